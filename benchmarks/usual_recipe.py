"""The usual recipe of Ray Train, DeepSpeed and webdataset, on our model. `throughput` and `gpu` run this."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from benchmarks.usual_loader import endless_batches
from pnpscale.model.operator import Operator, initial_value
from pnpscale.tasks import architecture_from_json


def work(run: dict[str, Any]) -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # as in pnpscale; otherwise it compiles for minutes
    torch.set_num_threads(run["threads"])
    torch.backends.cudnn.benchmark = True
    model, own = Operator(architecture_from_json(run["architecture"])), run["batch_size"] // run["workers"]
    model.load_state_dict({name: initial_value(name, each.shape) for name, each in model.named_parameters()})
    settings = {
        "train_micro_batch_size_per_gpu": own,
        "bf16": {"enabled": run["bf16"]},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": min(model.architecture.parameters, 2**24)},
    }
    adam = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam, config=settings)
    samples = endless_batches(Path(run["shard"]), model.architecture.tokenizers["images"].shape[0], "L", own)
    loader = torch.utils.data.DataLoader(samples, None, num_workers=run["loaders"], pin_memory=run["gpu"])
    times = []
    for _, (images, labels) in zip(range(run["steps"]), loader, strict=False):
        pixels = images.to(engine.device, non_blocking=True).permute(0, 2, 3, 1) / 255 - 0.5
        logits = engine({"images": pixels.to(model.dtype)}).logits[:, 0]
        engine.backward(functional.binary_cross_entropy_with_logits(logits, labels.to(logits)))
        engine.step()
        if run["gpu"] and len(times) + 1 in (run["warm_up"], run["steps"]):  # the two times that count
            torch.cuda.synchronize()
        times.append(time.time())
    if torch.distributed.get_rank() == 0:
        Path(run["out"]).write_text(json.dumps(times))


def main() -> None:
    """Called from elsewhere, since Ray cannot pickle `work` as a part of __main__."""
    import ray.train.torch

    run = json.loads(sys.argv[1])
    ray.init(include_dashboard=False)
    ray.train.torch.TorchTrainer(
        work,
        train_loop_config=run,
        scaling_config=ray.train.ScalingConfig(num_workers=run["workers"], use_gpu=run["gpu"]),
        run_config=ray.train.RunConfig(storage_path=str(Path(run["out"]).parent)),
    ).fit()
