import multiprocessing
import shutil
import socket
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from pnpscale.config.pack import PackConfig
from pnpscale.data import reader as reading
from pnpscale.data.dataset import Dataset
from pnpscale.data.order import training_samples
from pnpscale.data.reader import check_shards
from pnpscale.packing.pack import pack
from pnpscale.system.errors import Unreachable, UserError
from pnpscale.system.s3 import ATTEMPTS
from pnpscale.system.storage import locate, read_bytes
from tests.data.examples import encoded, numbered_dataset, numbers, pack_files, two_classes
from tests.harness import reader_of
from tests.s3 import s3_server

pytestmark = pytest.mark.slow


@pytest.fixture
def s3():
    with s3_server() as server:
        yield server


def epoch(reader, number=0):
    steps = range(number * len(reader) // 8, (number + 1) * len(reader) // 8)
    batches = reader.stream(training_samples(len(reader), 8, 0, step) for step in steps)
    return sorted(number for batch in batches for number in numbers(batch["images"]))


@pytest.mark.parametrize("source", ["folder", "images.zip"])
def test_packing_from_and_to_s3_twice_gives_the_local_pack(s3, tmp_path, source):
    local, _ = pack_files(tmp_path, two_classes(), positive=["ill"])
    for name, image in two_classes().items():
        locate(f"{s3.url}/folder/{name}").write_bytes(encoded(image))
    archive = shutil.make_archive(str(tmp_path / "images"), "zip", tmp_path / "source")
    locate(f"{s3.url}/images.zip").write_bytes(locate(archive).read_bytes())
    s3.suffix, s3.drops = source[-4:] if "." in source else ".png", 2
    for size in (8, 16):
        pack(PackConfig(f"{s3.url}/{source}", f"{s3.url}/out", positive=["ill"], size=size))
    remote = Dataset.open(f"{s3.url}/out")
    check_shards(remote)
    assert remote.fingerprint == local.fingerprint and not s3.drops
    assert {path.name for path in remote.root.iterdir()} == {path.name for path in local.root.iterdir()}


def test_an_epoch_survives_dropped_connections_and_503s(s3):
    reader = reader_of(numbered_dataset(f"{s3.url}/data", 400), "train", True)
    s3.refusals, s3.drops = 4, 12
    assert epoch(reader) == list(range(400))
    assert s3.refusals == s3.drops == 0


def test_a_dropped_read_continues_from_its_offset(s3):
    path, content = locate(f"{s3.url}/a.tar"), np.random.default_rng(0).bytes(9000)
    path.write_bytes(content)
    s3.drops = 2
    assert read_bytes(path, 1000, 9000) == content[1000:]
    assert s3.ranges == ["bytes=1000-8999", "bytes=5000-8999", "bytes=7000-8999"]


def test_retries_end_with_the_name_of_the_shard(s3, monkeypatch):
    reader = reader_of(numbered_dataset(f"{s3.url}/data", 8), "train", True)
    s3.drops, s3.dropped_after = 100, 0
    with pytest.raises(UserError, match=r"train-000000\.tar cannot be read"):
        reader.read(np.arange(8))
    assert len(s3.ranges) == ATTEMPTS
    s3.drops, s3.refusals = 0, 100
    with pytest.raises(UserError, match=r"train-000000\.tar cannot be read"):
        reader.read(np.arange(8))
    assert s3.refusals > 70


@pytest.mark.parametrize(
    ("disk_bytes", "least", "most"), [(2**20, 0, 0), (6 * 32 * 128, 0.4, 1), (0, 0.8, 2)]
)
def test_the_disk_cache_spares_later_epochs_as_far_as_its_bound_allows(
    s3, monkeypatch, disk_bytes, least, most
):
    monkeypatch.setattr(reading, "CACHE_BYTES", 0)
    monkeypatch.setattr(reading, "DISK_CACHE_BYTES", disk_bytes)
    reader = reader_of(numbered_dataset(f"{s3.url}/data", 960, 2**30), "train", True)
    epoch(reader)
    first = s3.bytes_sent
    assert epoch(reader, 1) == list(range(960))
    assert least <= (s3.bytes_sent - first) / first <= most


def test_a_shard_that_is_cut_or_deleted_during_a_run_is_named(s3):
    dataset = numbered_dataset(f"{s3.url}/data", 64)
    path = dataset.shard_paths("train")[1]
    for damage in (lambda: path.write_bytes(path.read_bytes()[:2048]), path.unlink):
        damage()
        for attempt in (lambda: check_shards(dataset), lambda: epoch(reader_of(dataset, "train", False))):
            with pytest.raises(UserError, match=r"train-000001\.tar"):
                attempt()


def test_missing_credentials_are_a_plain_error(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UserError, match="Unable to locate credentials"):
        Dataset.open(f"{s3.url}/data")


def test_a_mistyped_bucket_is_not_created(s3, tmp_path):
    with pytest.raises(UserError, match="bucket does not exist"):
        pack_files(tmp_path, two_classes(), positive=["ill"], out="s3://scnas/x")
    assert "scnas" not in locate(s3.url).fs.ls("")


def test_a_hung_store_gives_a_notice_and_then_an_error(s3, tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("s3fs.S3FileSystem.read_timeout", 0.1)
        monkeypatch.setattr("pnpscale.system.s3.PATIENCE_SECONDS", 0.2)
        with pytest.raises(Unreachable, match="does not answer"):
            pack_files(tmp_path, two_classes(), positive=["ill"], out=f"{s3.url}/x")
    assert capsys.readouterr().err.count("Trying again") == 1


def _epoch_elsewhere(root):
    return epoch(reader_of(Dataset.open(root), "train", False))


def test_the_processes_of_a_machine_share_one_cache_that_has_no_name(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    reader = reader_of(numbered_dataset(f"{s3.url}/data", 96), "train", False)
    first, requests = epoch(reader), len(s3.ranges)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(_epoch_elsewhere, f"{s3.url}/data").result() == first
    assert len(s3.ranges) == requests
    assert not list(tmp_path.glob("pnpscale*"))
