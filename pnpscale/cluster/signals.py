"""SIGTERM and Ctrl-C as a request to save and stop."""

import signal
import sys
from typing import Self

from upath import UPath

from pnpscale.cluster.local import STOP_SIGNALS


class Signals:
    def __init__(self) -> None:
        self.caught: int | None = None
        self._interrupted = False

    def __enter__(self) -> Self:
        self._before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def exit_if_caught(self, folder: UPath) -> None:
        if self.caught:
            print(f"Stopped by {signal.Signals(self.caught).name}. Add run.dir={folder} to resume.")
            sys.exit(128 + self.caught)

    def _note(self, number: int, _: object) -> None:
        if self._interrupted and number == signal.SIGINT:  # not SIGTERM, which some senders repeat
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.caught = self.caught or number
