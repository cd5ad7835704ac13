"""A call that the main thread can watch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[Value](action: Callable[[], Value]) -> Future[Value]:
    """Unlike an executor's, this thread does not hold up the exit after Ctrl-C."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
