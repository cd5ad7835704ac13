import numpy as np
import pytest

from pnpscale.data import reader as reading
from pnpscale.data.compression import expanded, npy_bytes, shrunk
from pnpscale.data.dataset import Dataset
from pnpscale.data.identity import stored_keys
from pnpscale.data.order import RUN, nth_part, training_samples
from pnpscale.data.reader import check_shards
from pnpscale.data.subset import Subset
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from tests.data.examples import numbered_dataset, numbers, pack_files, picture, pictures
from tests.harness import reader_of


@pytest.mark.parametrize(("count", "batch"), [(1, 4), (5, 8), (64, 16), (333, 7), (1000, 64)])
def test_each_epoch_has_every_sample_once(count, batch):
    steps = range(-(-3 * count // batch))
    epochs = np.concatenate([training_samples(count, batch, 0, step) for step in steps])[: 3 * count]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs.reshape(3, count))
    assert count < 5 or epochs[:count].tolist() != epochs[count : 2 * count].tolist()


@pytest.mark.parametrize("shard_bytes", [1, 50_000, 2**30])
@pytest.mark.parametrize("ranks", [1, 3])
def test_ranks_read_their_slots_from_any_number_of_shards(tmp_path, shard_bytes, ranks):
    dataset = numbered_dataset(tmp_path, 70, shard_bytes)
    for rank in range(ranks):
        batches = [training_samples(70, 10, 0, step)[nth_part(10, rank, ranks)] for step in range(9)]
        batches.append(np.empty(0, np.int64))
        for samples, arrays in zip(batches, reader_of(dataset, "train", True).stream(batches), strict=True):
            assert numbers(arrays["images"]) == samples.tolist()
            assert arrays["labels"].tolist() == arrays["masks"][:, 0, 1].tolist() == (samples % 2).tolist()


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from storage."""
    lengths, read_bytes = [], reading.read_bytes

    def counted(path, start, end):
        lengths.append(end - start)
        return read_bytes(path, start, end)

    monkeypatch.setattr(reading, "read_bytes", counted)
    return lengths


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """One sample in twenty is P."""
    images = (np.resize(np.array(divmod(at, 256), np.uint8), (8, 8, 1)) for at in range(4000))
    samples = (Sample(f"s{at}", image, int(at % 20 == 7), at) for at, image in enumerate(images))
    return write_dataset(locate(tmp_path_factory.mktemp("rare")), "classify", [], {"train": samples}, 2**21)


@pytest.mark.parametrize(
    ("fraction", "repeats", "batch", "ranks"),
    [
        (1, None, 8, 4),
        (1, [1, 6, 1, 0], 128, 1),
        (0.25, None, 16, 1),
        (0.7, [1, 6, 1, 0], 80, 2),
        (1, None, 1024, 8),
    ],
)
def test_little_more_is_read_than_is_used_even_without_a_cache(
    rare, monkeypatch, reads, fraction, repeats, batch, ranks
):
    monkeypatch.setattr(reading, "CACHE_BYTES", 0)
    subset = Subset(reader_of(rare, "train", False), fraction, False, 0, repeats)
    stored = np.searchsorted(rare.index("train")["group"], subset.index["group"])
    steps = range(3, 3 + 2 * len(subset) // batch)
    batches = [
        training_samples(len(subset), batch, 0, step)[nth_part(batch, ranks - 1, ranks)] for step in steps
    ]
    for samples, arrays in zip(batches, subset.stream(batches), strict=True):
        assert numbers(arrays["images"]) == stored[samples].tolist()
    assert sum(reads) <= 1.25 * subset.index["record"]["size"][np.concatenate(batches)].sum()


def test_neighbours_share_a_read_and_cached_samples_need_none(rare, reads):
    reader = reader_of(rare, "train", False)
    for epoch in (range(500), range(500, 1000)):
        list(reader.stream(training_samples(4000, 8, 0, step) for step in epoch))
        assert len(reads) < 1.5 * 4000 / RUN


def test_large_samples_are_read_singly(tmp_path, reads):
    reader = reader_of(numbered_dataset(tmp_path, 4, 2**30, side=512), "train", False)
    assert numbers(reader.read(np.array([2]))["images"]) == [2]
    assert reads == [reader.index["record"]["size"][2]]


def test_a_change_to_any_part_of_a_sample_names_the_shard(tmp_path):
    dataset = numbered_dataset(tmp_path, 2 * RUN)
    path = dataset.shard_paths("train")[1]
    content = path.read_bytes()
    for place in range(0, int(dataset.index("train")["record"]["size"][0]), 101):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(UserError, match=f"{path.name} has changed"):
            list(reader_of(dataset, "train", False).stream(np.arange(2 * RUN).reshape(-1, 8)))


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(bytes(512))])
def test_a_missing_or_cut_shard_is_named_at_the_start_and_later(tmp_path, damage):
    dataset = numbered_dataset(tmp_path, 2 * RUN)
    check_shards(dataset)
    reader = reader_of(dataset, "train", False)
    damage(dataset.shard_paths("train")[1])
    for attempt in (lambda: check_shards(dataset), lambda: reader.read(np.arange(2 * RUN))):
        with pytest.raises(UserError, match=r"train-000001\.tar"):
            attempt()


def test_an_altered_index_or_manifest_is_refused(tmp_path):
    dataset = numbered_dataset(tmp_path, 4)
    index = dataset.index("train")
    index["label"][0] = 1
    np.save(tmp_path / "train.index.npy", index)
    with pytest.raises(UserError, match="has changed"):
        check_shards(dataset)
    (tmp_path / "dataset.json").write_text('{"format": 1}')
    with pytest.raises(UserError, match="is damaged"):
        Dataset.open(tmp_path)


@pytest.mark.parametrize("height", [1, 2, 3, 7, 8, 33])
def test_an_image_of_any_height_is_expanded_to_the_same_bytes(height):
    image = np.random.default_rng(height).integers(256, size=(height, 1, 3), dtype=np.uint8).repeat(2000, 1)
    assert expanded(memoryview(shrunk(image))) == npy_bytes(image)


def test_compressed_shards_are_smaller_and_hold_the_same(tmp_path):
    files = pictures(f"images/{at}.png" for at in range(9)) | {
        f"masks/{at}.png": picture(at) // 200 for at in range(9)
    }
    plain, small = (
        pack_files(tmp_path / str(how), files, task="segment", size=96, compress=how)[0]
        for how in (False, True)
    )
    assert small.splits["train"].shards[0].bytes < 0.6 * plain.splits["train"].shards[0].bytes
    first, second = (reader_of(each, "train", True).read(np.arange(4)) for each in (plain, small))
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(*(stored_keys(each, "train", ()) for each in (plain, small)))
