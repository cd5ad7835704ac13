"""Python loads this into each process of the fault campaign. In a worker it records the samples of each
step, and carries out `order.json`: kill -9 a process while this one's stack shows a given function."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

NOTES = Path(os.environ["SABOTEUR_NOTES"])
step = 0


def record_samples(feed) -> None:
    batches = feed.training_batches

    def recorded(reader, steps, augmented, **settings):
        global step
        asked = []

        class Reader:
            decoders = reader.decoders

            def __len__(self):
                return len(reader)

            def stream(self, samples):
                return reader.stream(asked.append(numbers) or numbers for numbers in samples)

        for count, batch in enumerate(batches(Reader(), steps, augmented, **settings)):
            step = steps[count]
            line = {"step": step, "slot": settings["slots"].start, "samples": asked[count].tolist()}
            with (NOTES / "samples.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")
            yield batch

    feed.training_batches = recorded


def running() -> list[str]:
    """The pnpscale functions on each thread's stack, innermost first."""
    names = []
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_globals.get("__name__", "").startswith("pnpscale."):
                names.append(frame.f_code.co_qualname)
            frame = frame.f_back
    return names


def watch() -> None:
    while not hasattr(sys.modules.get("pnpscale.engine.loop"), "train"):
        time.sleep(0.1)
    record_samples(sys.modules["pnpscale.engine.feed"])
    sys.setswitchinterval(0.0005)  # or a short moment passes before this thread gets its turn
    sightings = 0
    while True:
        time.sleep(0.02)
        with contextlib.suppress(FileNotFoundError):
            order = json.loads((NOTES / "order.json").read_text())
            while order["rank"] == int(os.environ["RANK"]) and step >= order["after_step"]:
                time.sleep(0.001)
                sightings += order["function"] in (stack := running())
                if sightings == order["sighting"]:
                    (NOTES / "order.json").unlink()
                    (NOTES / "deed.json").write_text(json.dumps({"step": step, "stack": stack}))
                    os.kill(order["pid"] or os.getpid(), signal.SIGKILL)
                    return


threading.Thread(target=watch, daemon=True).start()
