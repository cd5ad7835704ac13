#!/usr/bin/env python3
"""Run a pnpscale command from this checkout on a cluster, follow its log, and exit with its status.

It sends the code, the local inputs that the command names, and WANDB_* and PNPSCALE_STORAGE from the
environment. Ctrl-C saves and stops the job.
"""

import argparse
import asyncio
import fnmatch
import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launch.parcel import CHECKOUT, Parcel, gather

# Not AWS_*: nodes have a role for one bucket, and your own keys would replace it.
PASSED = ["WANDB_*", "PNPSCALE_STORAGE"]


def submit(client: JobSubmissionClient, command: list[str], parcel: Parcel, patterns: list[str]) -> str:
    settings = {
        name: value
        for name, value in os.environ.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns) and not name.endswith("_DIR")
    }
    with tempfile.TemporaryDirectory() as folder:
        directory = Path(folder) / "job"
        for place, file in parcel.items():
            (directory / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, directory / place)
        # Ray would put `env_vars` on its workers' command lines. Python imports this module as it starts.
        module = Path(folder) / "sitecustomize"
        module.mkdir()
        (module / "__init__.py").write_text(f"import os\nos.environ.update({settings!a})\n")
        print(f"Passing on: {', '.join(sorted(settings)) or 'no settings'}")
        return client.submit_job(
            entrypoint=shlex.join(command),
            runtime_env={
                "working_dir": str(directory),
                "py_modules": [str(module)],
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"},  # to save in; the default is 3
            },
        )


async def follow(client: JobSubmissionClient, job: str) -> int:
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)
    while not (info := client.get_job_info(job)).status.is_terminal():  # the log's connection broke
        await asyncio.sleep(2)
    if info.status == JobStatus.STOPPED:
        return 128 + signal.SIGTERM
    if (status := info.driver_exit_code) is None:
        sys.exit(f"error: {info.message}")
    return 128 - status if status < 0 else status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of the job server (default: RAY_ADDRESS, or the tunnel's)")
    parser.add_argument("--env", action="append", default=[], metavar="PATTERN", help="pass these on too")
    parser.add_argument("command", help="such as train or study")
    parser.add_argument("keys", nargs=argparse.REMAINDER, metavar="key=value")
    arguments = parser.parse_args()
    if not (CHECKOUT / "pnpscale" / f"{arguments.command}.py").is_file():
        parser.error(f"pnpscale has no command '{arguments.command}'")
    address = arguments.address or os.environ.get("RAY_ADDRESS", "http://127.0.0.1:8265")
    os.environ["RAY_ADDRESS"] = address  # which Ray's client prefers to its argument
    os.environ["RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES"] = ""  # or it drops an input's folder named venv
    logging.disable(logging.WARNING)  # Ray would advise .gitignore for every large file
    parcel = gather(arguments.keys)
    try:
        client = JobSubmissionClient(address)
        command = ["python", "-m", f"pnpscale.{arguments.command}", *arguments.keys]
        job = submit(client, command, parcel, PASSED + arguments.env)
        print(f"Submitted {job}. If this terminal is lost, the job goes on.", flush=True)
        signal.signal(signal.SIGINT, lambda *_: client.stop_job(job))
        sys.exit(asyncio.run(follow(client, job)))
    except AuthenticationError as error:
        sys.exit(f"error: {error}\nCheck that the token in ~/.ray/auth_token is the cluster's.")
    except (ConnectionError, requests.ConnectionError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}\nCheck the tunnel to {address}.")
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
