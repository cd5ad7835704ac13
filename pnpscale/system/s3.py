"""What s3fs lacks: giving up on a silent store, continuing a broken read, and a conditional overwrite."""

import asyncio
import sys
import time
from typing import Any

import aiohttp
from botocore.exceptions import ConnectTimeoutError, ReadTimeoutError
from fsspec.asyn import sync
from s3fs import S3FileSystem
from s3fs.core import S3_RETRYABLE_ERRORS
from upath import UPath

from pnpscale.system.errors import Unreachable

ATTEMPTS = 5  # in a row without a byte of progress
PATIENCE_SECONDS = 25  # after the first time-out, which itself takes 15


def watch(store: S3FileSystem) -> None:
    """s3fs retries botocore's retries, so a hung store would keep a command silent for minutes."""
    silent_since = None

    def after_attempt(caught_exception: Exception | None, **_: Any) -> None:
        nonlocal silent_since
        server = store.s3.meta.endpoint_url
        if not isinstance(caught_exception, ConnectTimeoutError | ReadTimeoutError):
            silent_since = None
        elif silent_since is None:
            silent_since = time.monotonic()
            print(f"{server} does not answer. Trying again.", file=sys.stderr, flush=True)
        elif time.monotonic() - silent_since > PATIENCE_SECONDS:
            raise Unreachable(f"{server} does not answer. Check the store and the network, and run again.")

    store.s3.meta.events.register_first("needs-retry.s3", after_attempt, unique_id=__name__)


def replace(path: UPath, content: bytes, etag: str) -> bool:
    """Overwrite the object only if it still has this ETag. Returns whether it had."""
    try:
        path.fs.pipe_file(path.path, content, IfMatch=etag.strip('"'))  # Ceph matches no quoted one
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
            return False
        if code != "NotImplemented":
            raise
        path.fs.pipe_file(path.path, content)
    return True


def read_range(path: UPath, start: int, end: int) -> bytes:
    watch(path.fs)
    return sync(path.fs.loop, _read_range, path.fs, path.path, start, end)


async def _read_range(store: S3FileSystem, path: str, start: int, end: int) -> bytes:
    bucket, key, _ = store.split_path(path)
    chunks, failures = [], 0
    while start < end:
        # botocore and s3fs retry the request itself, 503s included, a bounded number of times.
        answer = await store._call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}")
        try:
            while chunk := await answer["Body"].read(2**20):
                chunks.append(chunk)
                start, failures = start + len(chunk), 0
            break
        except (*S3_RETRYABLE_ERRORS, aiohttp.ClientError) as error:
            if (failures := failures + 1) == ATTEMPTS:
                raise ConnectionError(f"the connection broke {ATTEMPTS} times in a row: {error}") from None
            await asyncio.sleep(0.05 * 2**failures)
        finally:
            answer["Body"].close()
    return b"".join(chunks)
