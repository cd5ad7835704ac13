"""Measure the tables of docs/results.md, and write them to OUT/results.md.

SOURCES is the folder of public sets. OUT keeps each finished run, so a second call resumes.
"""

import argparse
import subprocess
import sys
from pathlib import Path

# `shifts` and `deploy` use the models of the two before them.
NAMES = [
    "quality",
    "pruning",
    "shifts",
    "deploy",
    "tuning",
    "volumes",
    "rows",
    "band",
    "commands",
    "throughput",
    "scale",
    "faults",
    "pretraining",
]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sources", metavar="SOURCES", type=Path)
parser.add_argument("out", metavar="OUT", type=Path)
parser.add_argument("names", nargs="*", choices=NAMES, help="default: all")
given = parser.parse_args()
(tables := given.out / "tables").mkdir(parents=True, exist_ok=True)
for name in (name for name in NAMES if name in given.names or not given.names):
    line = [sys.executable, "-m", f"benchmarks.{name}", given.sources.absolute(), given.out.absolute()]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    print(text := f"## {name}\n{done.stdout}", flush=True)
    if done.returncode:
        sys.exit(f"error: {name} failed.")
    (tables / f"{name}.md").write_text(text)
    (given.out / "results.md").write_text("\n".join(map(Path.read_text, sorted(tables.glob("*.md")))))
