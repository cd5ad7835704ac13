"""A pretend GPU: CPU storage marked as "cpu:1", and held to CUDA's rules while the real DeepSpeed trains.

It sees where tensors are, how much memory they take, and when the host would wait. It has no kernels, no
concurrent streams and no NCCL.
"""

import contextlib
import sys
import threading
import traceback
import weakref
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, MEMORY = torch.device("cpu", 1), 2**33
NAMES = (DEVICE, "cpu:1")
MAY_MIX = {"copy_", "__set__", "__get__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "grad"}
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal"}


class Card:
    """What has happened on the device."""

    def __init__(self):
        self.allocated = self.peak = 0
        self.waits = []  # the function that caused each
        self.pinning_threads = set()

    def take(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def wait(self, *_):
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = (
            each for each in callers if each.co_filename != __file__ and "/torch/" not in each.co_filename
        )
        self.waits.append(next(ours).co_name)

    def pin(self, tensor):
        self.pinning_threads.add(threading.current_thread().name)
        return tensor


card = Card()


def tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors(*value)


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        released = isinstance(tensor, torch.nn.Parameter) and not tensor.numel()  # by ZeRO-3
        return released or hasattr(tensor.untyped_storage(), "on_device")


def marked(result):
    with torch._C.DisableTorchFunction():
        for storage in (tensor.untyped_storage() for tensor in tensors(result) if not tensor.is_meta):
            if not hasattr(storage, "on_device"):
                storage.on_device = weakref.finalize(storage, card.take, -storage.nbytes())
                card.take(storage.nbytes())
    return result


def copied(tensor, to_device):
    with torch._C._DisableTorchDispatch():
        copy = tensor.clone()
    return marked(copy) if to_device else copy


class Results(TorchDispatchMode):
    """What is computed from the device's tensors is on the device. This also reaches the backward pass."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        result = operation(*arguments, **keywords)
        if keywords.get("device") != DEVICE and not any(
            map(on_device, tensors(arguments, *keywords.values()))
        ):
            return result
        name = operation.overloadpacket.__name__
        masked = name == "index" and any(each.dtype == torch.bool for each in tensors(arguments[1]))
        if name in READ_BACK or masked:
            card.wait()
        fresh = not (operation._schema.is_mutable or operation.is_view or operation.namespace == "c10d")
        return marked(result) if fresh else result


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
            key = getattr(function.__self__, "__name__", "")
            return answers[key] if key in answers and on_device(arguments[0]) else function(*arguments)
        if name in ("to", "cpu"):
            return self._moved(function, arguments, keywords)
        self._check(name, arguments, list(tensors(arguments, *keywords.values())))
        result = function(*arguments, **keywords)
        asked = keywords.get("device") in NAMES or (name == "new_tensor" and on_device(arguments[0]))
        if (asked and name in ("tensor", "new_tensor")) or (name == "tolist" and on_device(arguments[0])):
            card.wait()
        return marked(result) if asked else result

    @staticmethod
    def _moved(function, arguments, keywords):
        tensor, *rest = arguments
        wanted = on_device(tensor) and function.__name__ == "to"
        for each in (*rest, keywords.get("device")):
            if isinstance(each, Tensor | str | torch.device):
                wanted = on_device(each) if isinstance(each, Tensor) else each in NAMES
        if wanted != on_device(tensor) and not (
            keywords.get("non_blocking") or any(each is True for each in rest)
        ):
            card.wait()
        rest = ["cpu" if isinstance(each, str | torch.device) and each in NAMES else each for each in rest]
        result = function(
            tensor, *rest, **keywords | ({"device": "cpu"} if keywords.get("device") in NAMES else {})
        )
        return result if wanted == on_device(result) else copied(result, wanted)

    @staticmethod
    def _check(name, arguments, given):
        if not any(places := list(map(on_device, given))):
            if name in ("all_reduce", "broadcast"):
                raise RuntimeError("NCCL was given a CPU tensor")
            return
        if name in ("numpy", "__array__"):
            raise TypeError("numpy() of a tensor on the device")
        # Weights of any other size have rows that no address would align.
        if name in ("linear", "conv2d") and not arguments[1].numel() % 8 and arguments[1].data_ptr() % 16:
            raise RuntimeError(f"{name} was given weights that are not aligned to 16 bytes")
        # The host's indexes may pick from the device's tensors, and a slice may be copied either way.
        indexed = name in ("__getitem__", "__setitem__") and places[0]
        sliced = name == "__setitem__" and not any(
            hasattr(each, "dtype") for each in [arguments[1], *tensors(arguments[1])]
        )
        mixed = any(tensor.ndim and not there for tensor, there in zip(given, places, strict=True))
        if mixed and not (indexed or sliced or name in MAY_MIX):
            raise RuntimeError(f"{name} was given tensors on two devices")


class Queue:
    """A stream or an event, with all its work done at once."""

    def __init__(self, *_, **__):
        self.synchronize = card.wait
        self.wait_stream = self.wait_event = self.record = self.wait = lambda *_: None

    def query(self):
        return True


def _under_rules(function, *arguments, **keywords):
    """A mode is off inside the functions that it handles, but hooks and recomputing run in `backward`."""
    with Rules():
        return function(*arguments, **keywords)


@contextlib.contextmanager
def pretend_gpu():
    from deepspeed.accelerator import get_accelerator

    # With these answers, DeepSpeed takes the branches that it takes for CUDA.
    answers = dict.fromkeys(
        ("is_synchronized_device", "resolves_data_dependency", "handles_memory_backpressure"), False
    )
    answers |= dict.fromkeys(("device_name", "current_device_name"), "cpu:1")
    answers |= dict.fromkeys(("current_stream", "default_stream"), Queue())
    accelerator = {name: partial(lambda answer, *_: answer, answer) for name, answer in answers.items()}
    with (
        mock.patch.multiple(
            type(get_accelerator()), **accelerator, Stream=Queue, Event=Queue, synchronize=card.wait
        ),
        mock.patch.multiple(
            Tensor, pin_memory=lambda tensor: card.pin(tensor), record_stream=lambda *_: None
        ),
        mock.patch(
            "torch.autograd._engine_run_backward", partial(_under_rules, torch.autograd._engine_run_backward)
        ),
        # What an operation saves for the backward pass is saved out of sight of Rules, with its true device.
        mock.patch.dict("torch.utils.checkpoint._allowed_determinism_checks_to_fns", default=torch.numel),
        mock.patch("torch.cuda.device", contextlib.nullcontext),
        mock.patch("pnpscale.system.ranks.device", lambda: DEVICE),
        mock.patch(
            "pnpscale.deploy.bundle.choose_device",
            lambda name: torch.device("cpu") if name == "cpu" else DEVICE,
        ),
        mock.patch("pnpscale.deploy.bundle.gpu_memory", lambda _: MEMORY),
        mock.patch("pnpscale.engine.hardware.gpu_memory", lambda _: MEMORY),
        Results(),
        Rules(),
    ):
        yield
