"""8-bit members of a shard, made smaller without loss: each row minus the one above, and then Zstandard."""

import io

import numpy as np

MAGIC = b"\x28\xb5\x2f\xfd"  # of Zstandard
LEAST_BYTES, LEAST_GAIN = 4096, 1.25  # below which a sample is not worth decoding


def npy_bytes(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


def shrunk(array: np.ndarray) -> bytes | None:
    """None where that does not pay."""
    from compression import zstd  # the GPU kit's Python lacks it

    if array.nbytes < LEAST_BYTES:
        return None
    content = zstd.compress(npy_bytes(np.diff(array, axis=0, prepend=np.uint8(0))), 1)
    return content if len(content) * LEAST_GAIN < array.nbytes else None


def expanded(content: memoryview) -> memoryview:
    """The .npy file, whether it was shrunk or not."""
    if content[:4] != MAGIC:
        return content
    from compression import zstd

    rows = np.load(io.BytesIO(zstd.decompress(content)), allow_pickle=False)
    return memoryview(npy_bytes(np.add.accumulate(rows, dtype=np.uint8)))
