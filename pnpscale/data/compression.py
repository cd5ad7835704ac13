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

    file = io.BytesIO(npy := zstd.decompress(content))
    np.lib.format.read_magic(file)
    shape, whole = np.lib.format.read_array_header_1_0(file)[0], bytearray(npy)
    _add_up(np.frombuffer(whole, np.uint8, offset=file.tell()).reshape(shape[0], -1))
    return memoryview(whole)


def _add_up(rows: np.ndarray) -> None:
    """A running sum in place, by pairs. numpy's own adds one byte at a time, and takes four times as long."""
    if len(rows) > 1:
        rows[1::2] += rows[:-1:2]
        _add_up(rows[1::2])
        rows[2::2] += rows[1:-1:2]
