"""Kill workers, drivers and nodes at random moments, and compare each run with an undisturbed one.

usage: tests/isolated python -m benchmarks.faults SOURCES OUT
"""

import contextlib
import json
import random
import shutil
import sys
import time
import zlib
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from upath import UPath

from benchmarks.runs import saved
from pnpscale.data.phantoms import pack_phantoms
from pnpscale.system.storage import locate, write_json
from tests.cluster.processes import Program, command_line, last_checkpoint
from tests.harness import EAGER, SMALL, edits_made, lines, losses
from tests.s3 import s3_server

STEPS, COMPARED, TOLERANCE = 80, 20, 1e-4
# ZeRO stage, storage, seconds between checkpoints, and the workers at the start and after each kill.
CELLS = [
    (1, "disk", 0, [2, 2, 2, 2, 2, 2, 2]),
    (3, "s3", 0, [2, 2, 2, 2, 2, 2]),
    (2, "disk", 0.5, [1, 1, 1, 1, 1, 1]),
    (2, "s3", 0.5, [1, 1, 1, 1, 1]),
    (1, "disk", 0.5, [2, 1, 2, 1, 2]),
    (2, "s3", 0.5, [1, 2, 3, 1, 2]),
    (3, "disk", 0.5, [2, 1, 3, 2, 1]),
]
# The function that marks a moment, and the most looks, a millisecond or more apart, that may pass in it.
MOMENTS = {
    "barrier": ("Trainer.barrier", 30),
    "upload": ("_write_parts", 3),
    "step": ("Engine.train_step", 30),
    "commit": ("Saver._commit", 3),
    "validation": ("Trainer.validate", 10),
    "start": None,
}


def small_phantoms(folder: Path) -> Path:
    if not (folder / "dataset.json").exists():
        pack_phantoms(locate(folder), {"train": 301, "val": 45, "calibration": 181, "test": 33})
    return folder


class Run:
    def __init__(self, data: Path, folder: UPath, notes: Path, stage: int, seconds: float = 60) -> None:
        self.folder, self.notes = folder, notes
        self._keys = [*SMALL, *EAGER, f"data.path={data}", f"run.dir={folder}", f"zero.stage={stage}"]
        self._keys += [f"train.steps={STEPS}", "device=cpu", f"run.checkpoint_seconds={seconds}"]
        shutil.rmtree(notes, ignore_errors=True)
        notes.mkdir(parents=True)

    def start(self, workers: int, retries: int = 0) -> Program:
        paths = Path(__file__).parent / "saboteur", Path(__file__).parents[1]
        environment = {"PYTHONPATH": ":".join(map(str, paths)), "SABOTEUR_NOTES": str(self.notes)}
        keys = *self._keys, f"workers={workers}", f"cluster.retries={retries}"
        return Program(sys.executable, "-m", "pnpscale.train", *keys, environment=environment)

    def kill(self, command: Program, order: dict[str, Any], chance: random.Random) -> dict[str, Any]:
        """Returns once no worker of the attempt is left."""
        command.wait_until(lambda: len(command.workers()) == order["workers"])
        workers = command.workers()
        victim = {
            "worker": workers[order["rank"]],
            "driver": command.process,
            "node": next(each for each in command.processes() if "raylet/raylet " in command_line(each)),
        }[order["victim"]]
        deed = {}
        if moment := MOMENTS[order["moment"]]:
            pid = None if order["victim"] == "worker" else victim.pid
            how = {"function": moment[0], "sighting": chance.randint(1, moment[1]), "pid": pid}
            write_json(locate(self.notes / "order.json"), order | how)
            command.wait_until((self.notes / "deed.json").exists)
        else:
            time.sleep(chance.uniform(0, 4))
            victim.kill()
        while set(workers) & set(command.processes()):
            time.sleep(0.05)
        if moment:
            deed = json.loads((self.notes / "deed.json").read_text())
            (self.notes / "deed.json").unlink()
        resumed = last_checkpoint(self.folder)
        committed = [edit for edit in edits_made(self.folder) if edit[0] <= resumed] if resumed else []
        return order | deed | {"resumed": resumed, "committed": committed}

    def outcome(self, command: Program) -> dict[str, Any]:
        status, out, error = command.finish()
        assert status == 0, out + error
        fed: dict[str, set[int]] = {}
        for line in lines(self.notes / "samples.jsonl"):  # a repeated step must get the same samples again
            for slot, sample in enumerate(line["samples"], line["slot"]):
                fed.setdefault(f"{line['step']}/{slot}", set()).add(sample)
        return {
            "losses": losses(self.folder),
            "decisions": lines(self.folder / "edits.jsonl"),
            "edits": edits_made(self.folder),
            "samples": {place: sorted(samples) for place, samples in fed.items()},
            "weights": zlib.crc32((self.folder / "model/weights.safetensors").read_bytes()),
        }


def undisturbed(data: Path, scratch: Path, stage: int, workers: int) -> dict[str, Any]:
    shutil.rmtree(scratch, ignore_errors=True)
    run = Run(data, locate(scratch / "run"), scratch / "notes", stage)
    with run.start(workers) as command:
        return run.outcome(command)


def disturbed(data: Path, scratch: Path, number: int) -> dict[str, Any]:
    stage, storage, seconds, counts = CELLS[number]
    chance, kills, same = random.Random(number), [], len(set(counts)) == 1
    steps = sorted(chance.sample(range(2, STEPS - COMPARED - 5), len(counts) - 1))
    moments = ["barrier", "upload", *chance.sample(list(MOMENTS)[2:], len(steps) - 2)]
    chance.shuffle(moments)
    shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(s3_server()).url if storage == "s3" else scratch
        run, command = Run(data, locate(root) / "run", scratch / "notes", stage, seconds), None
        retries = len(steps) if same else 0  # without them, a killed worker ends the command too
        for step, moment, workers in zip(steps, moments, counts, strict=False):
            command = command or stack.enter_context(run.start(workers, retries))
            victim = chance.choice(["worker", "worker", "worker", "driver", "driver", "node"])
            rank = 0 if moment == "commit" else chance.randrange(workers)
            order = {"victim": victim, "moment": moment, "after_step": step, "rank": rank, "workers": workers}
            kills.append(run.kill(command, order, chance))
            if victim != "worker" or not retries:
                assert command.process.wait(timeout=300) != 0
                while command.processes():
                    time.sleep(0.05)
                command = None
        return run.outcome(command or stack.enter_context(run.start(counts[-1]))) | {"kills": kills}


def compare(found: dict[str, Any], expected: dict[str, Any], same_count: bool) -> tuple[bool, str]:
    sound = found["samples"] == expected["samples"] and len(found["losses"]) == STEPS
    sound &= all(found["edits"][: len(kill["committed"])] == kill["committed"] for kill in found["kills"])
    if same_count:
        identical = all(found[key] == expected[key] for key in ("losses", "decisions", "weights"))
        return sound and identical, "bit-identical" if identical else "DIFFERENT"
    gaps = [abs(ours - theirs) for ours, theirs in zip(found["losses"], expected["losses"], strict=True)]
    gap = max(max(gaps[kill["resumed"] :][:COMPARED]) for kill in found["kills"])
    edits = "the same edits" if found["edits"] == expected["edits"] else "other later edits"
    return sound and gap <= TOLERANCE, f"within {gap:.1e}, {edits}"


def main(out: Path) -> None:
    data = small_phantoms(out / "data")
    print("| Stage | Storage | Workers | Kills | Edits | Against the undisturbed run | Passed |")
    print("| --- " * 7 + "|")
    kills, verdicts = [], []
    for number, (stage, storage, _, counts) in enumerate(CELLS):
        name = f"undisturbed-{stage}-{counts[0]}"
        expected = saved(out / f"{name}.json", partial(undisturbed, data, out / name, stage, counts[0]))
        found = saved(out / f"cell-{number}.json", partial(disturbed, data, out / f"cell-{number}", number))
        passed, words = compare(found, expected, same_count := len(set(counts)) == 1)
        workers = counts[0] if same_count else " → ".join(map(str, counts))
        row = stage, storage, workers, len(found["kills"]), len(found["edits"]), words, passed
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
        kills += found["kills"]
        verdicts.append(passed)
    for key in ("victim", "moment"):
        print(f"{len(kills)} kills by {key}: {dict(Counter(kill[key] for kill in kills))}")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(Path(sys.argv[2]).absolute() / "faults")
