"""The dry run: what a config would take, without training."""

import dataclasses
import tempfile
import time

from rich.console import Console
from rich.table import Column, Table

from pnpscale.config.train import TrainConfig
from pnpscale.model.memory import GIB
from pnpscale.run.job import prepare
from pnpscale.sen.budget import largest_architecture


def dry_run(config: TrainConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(
            dataclasses.replace(config, run=dataclasses.replace(config.run, dir=folder)), time.time()
        )
    in_bf16 = config.precision == "bf16" or (config.precision, config.device) == ("auto", "cuda")
    precision, value_bytes = ("bf16", 2) if in_bf16 else ("fp32", 4)
    largest = largest_architecture(config.sen, job.architecture)
    columns = []
    for model in (job.architecture, largest):
        memory = job.memory(model, config.workers, value_bytes)
        columns.append(
            {
                "Parameters": f"{model.parameters:,}",
                "Training FLOPs per sample": f"{model.training_flops:.3g}",
                "Training FLOPs of all steps": f"{job.step_flops(model) * job.steps:.3g}",
                "Memory per rank, GiB": f"{sum(memory.values()) / GIB:.2f}",
                **{f"  {use}": f"{size / GIB:.2f}" for use, size in memory.items()},
            }
        )
    table = Table("", Column("At the start", justify="right"), Column("At k_max", justify="right"), box=None)
    for name in columns[0]:
        table.add_row(name, *(column[name] for column in columns))
    shape = job.dataset.preprocessing.shape
    at = f" at {'×'.join(map(str, shape))} px" if any(shape) else ""
    print(
        f"{job.steps:,} steps of {job.batch_size} samples{at}; "
        f"workers={config.workers}, ZeRO stage {config.zero.stage}, {precision}."
    )
    Console().print(table)
    print("Memory is an estimate. Python and the libraries take about 1 GiB more per rank.")
