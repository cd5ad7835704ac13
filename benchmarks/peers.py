"""What a researcher would use, on our splits: a probe on a frozen DINOv2, or a U-Net.

usage: python -m benchmarks.peers probe ZIP PACK SIDE
       python -m benchmarks.peers unet PACK SEED RATE SECONDS

Each prints its figures as JSON.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.runs import PLAIN, job_for
from pnpscale.data.batches import training_batches
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.decode.files import list_files
from pnpscale.decode.images import load_image
from pnpscale.decode.labels import Label
from pnpscale.decode.masks import decompressed
from pnpscale.engine.process import reuse_freed_memory
from pnpscale.objectives.supervised import mask_losses
from pnpscale.run.job import Job
from pnpscale.system.devices import choose_dtype

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def pixels(images: Tensor) -> Tensor:
    return ((images.permute(0, 3, 1, 2) - MEAN) / DEVIATION).to(DEVICE)


def probe(source: str, data: str, side: str) -> dict[str, float]:
    """On the class token and the mean token. It learns from calibration cases too, and val chooses its C."""
    dtype, files = choose_dtype("auto", DEVICE), {file.name: file for file in list_files(source)}
    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=int(side))
    network, dataset, features = network.eval().to(DEVICE, dtype), Dataset.open(data), {}
    for split in SPLITS:
        images = np.stack(
            [load_image(files[name].read(), [int(side)] * 2, 3)[0] for name in dataset.sources(split)]
        )
        with torch.inference_mode():
            tokens = (
                network.forward_features(pixels(part / 255).to(dtype))
                for part in torch.from_numpy(images).split(16)
            )
            own = torch.cat(
                [torch.cat([each[:, 0], each[:, 1:].mean(1)], 1).float().cpu() for each in tokens]
            )
        features[split] = own.numpy(), dataset.index(split)["label"]
    training = list(map(np.concatenate, zip(features["train"], features["calibration"], strict=True)))
    models = [
        make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / c, max_iter=500)).fit(*training)
        for c in (0.003, 0.03, 0.3)
    ]
    best = min(
        models, key=lambda model: log_loss(features["val"][1], model.predict_proba(features["val"][0]))
    )
    return {
        split: roc_auc_score(features[split][1], best.decision_function(features[split][0]))
        for split in ("val", "test")
    }


def unet(data: str, seed: str, rate: str, seconds: str) -> dict[str, float]:
    """On a pretrained ResNet-18, or for volumes MONAI's. It has our augmentation and loss, and one core."""
    reuse_freed_memory()  # as our workers do
    torch.manual_seed(int(seed))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        job = job_for(f"data.path={data}", f"run.dir={folder}", *PLAIN)
    inputs, reader = job.start.inputs, job.reader("train")
    model, logits = (_volume_network if inputs.preprocessing.volume else _image_network)(job)
    adam = torch.optim.AdamW(model.parameters(), fused=True)
    view = partial(inputs.augmented, job.config.augment, len(reader))
    order = {"seed": int(seed), "slots": slice(None), "device": torch.device("cpu")}
    augmented, began = partial(job.task.training_batch, view, job.architecture), time.process_time()
    for batch in training_batches(
        reader, range(10**9), augmented, batch_size=min(job.batch_size, 8), **order
    ):
        if (done := (time.process_time() - began) / float(seconds)) >= 1:
            break
        adam.param_groups[0]["lr"] = float(rate) * min(done / 0.05 + 0.01, 1, (1 - done) / 0.5)
        own = logits(batch["images"]).flatten(0, 1)
        mask_losses(own, batch["labels"].to(DEVICE).reshape_as(own)).mean().backward()
        adam.step()
        adam.zero_grad()
    model.eval().requires_grad_(False)
    results = {}
    for split in ("val", "test"):
        reader, dice, lesions = job.reader(split), [], []
        samples = np.arange(len(reader))
        for case, (truth,) in zip(
            reader.stream(samples[:, None]), reader.members(samples, "truth"), strict=True
        ):
            own = logits(inputs.scaled({"images": torch.from_numpy(case["images"])})["images"])
            true = torch.from_numpy(decompressed(bytes(truth)) == Label.P)
            shape, mode = true.shape[2 - own.ndim :], "bilinear" if own.ndim == 4 else "trilinear"
            found = (functional.interpolate(own, shape, mode=mode)[0].cpu() >= 0).flatten(1)
            true = true.view_as(found)
            lesions += true.any(1).tolist()
            dice += (2 * (found & true).sum(1) / (found.sum(1) + true.sum(1))).nan_to_num(1).tolist()
        results |= {split: float(np.mean(dice)), f"{split} with P": float(np.mean(dice, where=lesions))}
    return results


def _image_network(job: Job) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    import segmentation_models_pytorch as smp

    model, shape = smp.Unet("tu-resnet18.a1_in1k"), job.dataset.preprocessing.shape

    def logits(images: Tensor) -> Tensor:
        sized = functional.interpolate(
            pixels(images), [32 * round(side / 32) for side in shape], mode="bilinear"
        )
        with torch.autocast(DEVICE.type, torch.bfloat16, choose_dtype("auto", DEVICE) == torch.bfloat16):
            return functional.interpolate(model(sized).float(), shape, mode="bilinear")

    return model.to(DEVICE, memory_format=torch.channels_last), logits


def _volume_network(job: Job) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    own = job.start.inputs.preprocessing
    model = UNet(3, own.channels, job.task.questions, (16, 32, 64, 128), (2, 2, 2), num_res_units=2)

    def logits(images: Tensor) -> Tensor:
        voxels = images.movedim(-1, 1).to(DEVICE)
        return model(voxels) if model.training else sliding_window_inference(voxels, own.shape, 1, model)

    return model.to(DEVICE, memory_format=torch.channels_last_3d), logits


if __name__ == "__main__":
    print(json.dumps({"probe": probe, "unet": unet}[sys.argv[1]](*sys.argv[2:])))
