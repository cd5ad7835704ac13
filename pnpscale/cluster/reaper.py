"""Ends every process of a private Ray once the command that started it has gone, however it went."""

import contextlib
import os
import shutil
import sys
import time

import psutil

MARK = "PNPSCALE_PRIVATE_RAY"  # in the environment of each of those processes; holds their scratch folder


def marked(variable: str, value: str) -> list[psutil.Process]:
    """Agents and workers leave their parent's process group and outlive it, so only a mark finds them all."""
    others = (process for process in psutil.process_iter(["environ"]) if process.pid != os.getpid())
    return [process for process in others if (process.info["environ"] or {}).get(variable) == value]


def reap(variable: str, value: str) -> None:
    while processes := marked(variable, value):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)


if __name__ == "__main__":
    sys.stdin.read()  # a pipe from the command, which the kernel closes with it
    reap(MARK, os.environ[MARK])
    shutil.rmtree(os.environ[MARK], ignore_errors=True)
