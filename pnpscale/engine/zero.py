"""A DeepSpeed ZeRO engine built from a snapshot, and read back into one. The only importer of DeepSpeed."""

import gc
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from deepspeed.runtime import compiler
from torch import Tensor, nn
from torch.nn import functional

from pnpscale.config.train import TrainConfig
from pnpscale.data.batches import Batch
from pnpscale.engine.assembly import Fragment, assembled
from pnpscale.engine.optimizer import ShardOptimizer, muon_matrices
from pnpscale.engine.teacher import Teacher
from pnpscale.model.memory import LARGEST_BUCKET, bucket_elements
from pnpscale.model.operator import Operator, in_parts, parameter_shapes
from pnpscale.model.snapshot import MOMENTS, Snapshot, roles
from pnpscale.objectives.objective import Objective
from pnpscale.system import ranks

# Otherwise DeepSpeed compiles a shared-memory op on CPUs, which takes minutes and needs a compiler.
deepspeed.ops.__compatible_ops__ = {}
# Its own Muon, which it imports though it is not used here, would take a second to import torch's compiler.
compiler.compile = lambda: compiler.dummy_decorator


class Engine:
    def __init__(
        self,
        snapshot: Snapshot,
        config: TrainConfig,
        dtype: torch.dtype,
        optimizer: str,
        compiled: bool = False,
    ) -> None:
        self.architecture, self.step, self.dtype = snapshot.architecture, snapshot.step, dtype
        self.model = Operator(snapshot.architecture, config.train.recompute)
        for unit in self.model.units.values():
            unit.compiled = compiled
        # Trying each convolution's kernels repays as compiling does.
        torch.backends.cudnn.benchmark = compiled
        self._parameters = dict(self.model.named_parameters())
        settings = _settings(config, dtype, bucket_elements(snapshot.architecture))
        self._stage = settings["zero_optimization"]["stage"]
        self._frozen: dict[str, Tensor] = {}  # this rank's share, in fp32, since DeepSpeed keeps no such copy
        # The setters below change only the fp32 master copy, so the module needs its weights first.
        for number, (name, parameter) in enumerate(self._parameters.items()):
            value = snapshot.read(name, "value")
            parameter.data = value.to("cpu", dtype, copy=True)
            if not parameter.requires_grad and number % ranks.count() == ranks.rank():
                self._frozen[name] = value.to("cpu", copy=True)
        for buffer in self.model.buffers():  # a backbone's constants, which DeepSpeed would leave as they are
            buffer.data = buffer.to(ranks.device(), dtype if buffer.is_floating_point() else buffer.dtype)
        self.teacher = Teacher(snapshot, dtype) if "teacher" in roles(self.architecture) else None
        if self._stage == 3:  # partitions one tensor at a time, where initialize would move all to the GPU
            deepspeed.zero.Init(module=self.model, config_dict_or_path=settings, dtype=dtype)
        # One parameter group: stages 1 and 2 link only the first group's moments.
        learning = [each for each in self._parameters.values() if each.requires_grad]
        if self._stage == 3:  # has no `parameter_alignment`, and a lone rank computes on its flat tensor
            learning.sort(key=lambda each: vars(each)["ds_numel"] % 8 > 0)
        own = self._own = ShardOptimizer(learning, config.train.weight_decay, dtype)
        self._engine, self._optimizer, _, _ = deepspeed.initialize(
            model=self.model, optimizer=own, config=settings
        )
        (flat,) = (
            self._optimizer.fp32_partitioned_groups_flat
            if self._stage == 3
            else own.param_groups[0]["params"]
        )
        own.state[flat] = {moment: torch.zeros_like(flat) for moment in MOMENTS}
        own.state[flat]["step"] = torch.tensor(float(snapshot.step), device=flat.device)
        self._restore(snapshot)
        if optimizer == "muon":
            shapes = muon_matrices(self.architecture)
            own.use_muon(flat, shapes, {name: self._fragment(name, "value") for name in shapes})

    def train_step(
        self, parts: Sequence[Batch], batch_size: int, learning_rate: float, objective: Objective
    ) -> Tensor:
        """One optimizer step on this rank's parts of a batch. Returns their share of its mean loss."""
        objective.begin_step(self.step)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        shares, network = [], partial(in_parts, self._engine, self.architecture)
        for part in parts:
            loss = objective.loss(network, part, self.teacher) / batch_size
            self._engine.backward(loss * (ranks.count() * len(parts)))  # undoes DeepSpeed's two averages
            self._engine.step()
            shares.append(loss.detach())
        objective.end_step(batch_size)
        if self.teacher:
            self.teacher.follow(self._whole_parameters(), objective.teacher_momentum)
        self.step += 1
        return torch.stack(shares).sum()

    @property
    def gradient_norm(self) -> Tensor:
        """Of the latest step, over all ranks. If it is not finite, the step learned nothing."""
        return self._own.norm

    def snapshot(self) -> Snapshot:
        """A view of the live engine, good until its next step."""
        return Snapshot(
            self.architecture, self.step, assembled(parameter_shapes(self.architecture), self._fragment)
        )

    def _whole_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each is good until the next is taken. At stage 3 a layer at a time is gathered."""
        for _, group in itertools.groupby(self._parameters.items(), lambda item: item[0].rpartition(".")[0]):
            layer = dict(group)
            with deepspeed.zero.GatheredParameters(list(layer.values()), enabled=self._stage == 3):
                yield from layer.items()

    def _fragment(self, name: str, role: str) -> Fragment:
        parameter: Any = self._parameters[name]
        if self.teacher and role == "teacher":
            return None if ranks.rank() else (0, self.teacher.weights[name])
        if not parameter.requires_grad:
            return (0, self._frozen[name]) if role == "value" and name in self._frozen else None
        if self._stage == 3:
            own = (
                fragments.safe_get_local_fp32_param(parameter)
                if role == "value"
                else fragments.safe_get_local_optimizer_state(parameter, role)
            )
            start = ranks.rank() * own.numel()
            return start, own[: max(parameter.ds_numel - start, 0)]  # the last ranks hold padding
        if mapping := parameter._hp_mapping:
            return mapping.lp_fragment_address.start, mapping.get_hp_fragment(
                None if role == "value" else role
            )
        return None

    def close(self) -> None:
        self._engine.destroy()
        del self._engine, self._optimizer, self._own, self._parameters, self.model, self.teacher, self._frozen
        gc.collect()  # the engine is full of cycles, and its memory is needed for the next one
        gc.freeze()  # or each collection would walk all that DeepSpeed has imported

    def _restore(self, snapshot: Snapshot) -> None:
        if self._stage < 3:
            self._optimizer._lazy_init_hp_params_optimizer_state()
        for name, parameter in self._parameters.items():
            for role in ("value", *MOMENTS) if parameter.requires_grad else ():
                self._write(parameter, role, snapshot.read(name, role).to(ranks.device()))

    def _write(self, parameter: nn.Parameter, role: str, whole: Tensor) -> None:
        set_value, set_moment = fragments.safe_set_full_fp32_param, fragments.safe_set_full_optimizer_state
        if self._stage == 3:  # its whole-tensor setters fail unless the ranks divide the size
            set_value = fragments.safe_set_local_fp32_param
            set_moment = fragments.safe_set_local_optimizer_state
            padded = functional.pad(whole.flatten(), (0, -whole.numel() % ranks.count()))
            whole = padded.chunk(ranks.count())[ranks.rank()]
        if role == "value":
            set_value(parameter, whole)
        else:
            set_moment(parameter, whole, role)


def _settings(config: TrainConfig, dtype: torch.dtype, bucket: int) -> dict[str, Any]:
    bf16, shared, accumulates = dtype == torch.bfloat16, ranks.count() > 1, config.train.accumulation > 1
    # Asked to accumulate in fp32, stage 1 turns into another optimizer, which is not ZeRO's.
    stage = max(config.zero.stage, 2) if bf16 and accumulates else config.zero.stage
    return {
        "train_micro_batch_size_per_gpu": 1,  # used only for DeepSpeed's throughput log
        "timers": {"throughput": {"enabled": False}},  # which would wait for the GPU twice in each part
        "gradient_accumulation_steps": config.train.accumulation,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.0,  # the optimizer sees to that, and to overflows
        "bf16": {"enabled": bf16, "check_grad_overflow": False},
        "data_types": {"grad_accum_dtype": "fp32" if accumulates else None},
        "communication_data_type": "fp32" if shared else None,
        "zero_optimization": {
            "stage": stage,
            "parameter_alignment": stage < 3,  # fast matrix kernels need multiples of 16 bytes
            "overlap_comm": shared,  # at the price of one wait for the GPU, as the backward pass ends
            "compute_grad_norm": stage == 3,  # where it cannot be turned off
            "sub_group_size": 2**62,  # one flat tensor
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": LARGEST_BUCKET,
            # All in proportion, so that a small model is released and prefetched as a large one is.
            "stage3_param_persistence_threshold": bucket // 256,
            "stage3_prefetch_bucket_size": bucket // 8,
            "stage3_max_reuse_distance": bucket // 8,
            "stage3_max_live_parameters": bucket,
        },
    }
