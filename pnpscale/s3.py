"""A ranged read from S3 that continues where a connection broke. s3fs would start it again."""

import asyncio

import aiohttp
from fsspec.asyn import sync
from s3fs import S3FileSystem
from s3fs.core import S3_RETRYABLE_ERRORS
from upath import UPath

ATTEMPTS = 5  # in a row without a byte of progress


def read_range(path: UPath, start: int, end: int) -> bytes:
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
