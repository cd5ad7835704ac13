"""What a model is trained for. No other package tells one task from another. A new one is listed here."""

from typing import Any

from pnpscale.inputs.combined import tokenizers_from_json
from pnpscale.model.architecture import Architecture
from pnpscale.tasks.base import Task
from pnpscale.tasks.classify import Classify
from pnpscale.tasks.pretrain import Pretrain
from pnpscale.tasks.segment import Segment

TASKS: dict[str, type[Task]] = {"classify": Classify, "segment": Segment, "pretrain": Pretrain}


def architecture_from_json(saved: dict[str, Any]) -> Architecture:
    task = saved["task"]
    if isinstance(task, str):  # before format 4
        task = {"name": task} | ({"prototypes": saved["prototypes"]} if saved.get("prototypes") else {})
    widths = saved["stem_width"], saved["token_width"], saved["depth"]
    return Architecture(
        TASKS[task["name"]](**task),
        tokenizers_from_json(saved),
        *widths,
        saved["groups"],
        saved.get("frozen", []),
    )
