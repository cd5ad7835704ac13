"""The README's pneumonia commands, over three seeds.

usage: python -m benchmarks.pneumonia SOURCES OUT
"""

import sys
from pathlib import Path

from benchmarks.runs import SEEDS, packed, whole_command
from pnpscale.journal import Follower
from pnpscale.storage import locate


def main(sources: Path, out: Path) -> None:
    data, rows = packed(sources, out, "pneumonia"), {}
    for seed in SEEDS:
        folder = out / f"default/pneumonia-{seed}"
        run = whole_command(data, folder, "workers=2", f"seed={seed}")
        edits = Follower(locate(folder / "edits.jsonl")).new_records()
        rows[str(seed)] = {
            "val auc": run["val"]["auc"],
            **{key: run["test"][key] for key in ("auc", "accuracy", "undecided", "fpr", "fnr")},
            **{key: run[f"{key}_seconds"] for key in ("train", "startup", "planning", "barrier")},
            "growths": len({edit["step"] for edit in edits if edit["action"] == "grow"}),
        }
    columns = list(rows["0"])
    rows["mean"] = {key: sum(row[key] for row in rows.values()) / len(rows) for key in columns}
    print("| seed | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for seed, row in rows.items():
        print(f"| {seed} | " + " | ".join(f"{value:.4g}" for value in row.values()) + " |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
