import io
import json
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from pnpscale.config.pack import PackConfig
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.data.order import training_samples
from pnpscale.data.reader import check_shards
from pnpscale.decode.images import load_image
from pnpscale.decode.labels import Label
from pnpscale.packing import pack as pack_module
from pnpscale.packing import publishing
from pnpscale.system.errors import UserError
from tests.data.examples import encoded, pack_files, picture, pictures, rows, two_classes, write_files
from tests.harness import reader_of


def everything(dataset, split):
    reader = reader_of(dataset, split, dataset.has_masks)
    return reader.read(np.arange(len(reader)))


def test_shards_hold_what_samples_csv_says_and_no_names(tmp_path):
    files = two_classes(prefix="train/") | two_classes(3, "test/", 100)
    dataset, samples = pack_files(tmp_path, files, positive=["ill"])
    assert samples.keys() == files.keys()
    for split in SPLITS:
        names, arrays = (
            [name for name, row in samples.items() if row["split"] == split],
            everything(dataset, split),
        )
        assert names and all(name.startswith("test/") == (split == "test") for name in names)
        np.testing.assert_array_equal(
            arrays["images"], [load_image(files[name], [16, 16], 1)[0] for name in names]
        )
        assert arrays["labels"].tolist() == ["/ill/" in name for name in names]
        assert b"well" not in dataset.shard_paths(split)[0].read_bytes()
    train = everything(dataset, "train")
    assert np.abs(np.diff(train["labels"].astype(int))).sum() > 2, "not shuffled"
    assert dataset.preprocessing.mean == pytest.approx([train["images"].mean() / 255])
    assert dataset.preprocessing.std == pytest.approx([train["images"].std() / 255])


@pytest.mark.slow
def test_shards_open_in_stock_webdataset(tmp_path):
    import webdataset

    dataset, samples = pack_files(tmp_path, two_classes(), positive=["ill"])
    read = list(webdataset.WebDataset(str(dataset.root / "train-000000.tar"), shardshuffle=False).decode())
    listed = [(row["key"], int(row["label"])) for row in samples.values() if row["split"] == "train"]
    assert [(sample["__key__"], sample["cls"]) for sample in read] == listed
    np.testing.assert_array_equal(
        [sample["image.npy"] for sample in read], everything(dataset, "train")["images"]
    )


def test_several_masks_are_united_and_an_empty_one_is_not_p(tmp_path):
    left, right = np.zeros((2, 32, 32), np.uint8)
    left[:, :4], right[:, -8:] = 255, 1
    files = pictures(f"{at}.png" for at in range(10))
    files |= {f"{at}_mask.png": left * (at % 2) for at in range(10)} | {"1_mask_1.png": right}
    dataset, samples = pack_files(tmp_path, files, task="segment")
    areas = [area for split in SPLITS for area in everything(dataset, split)["masks"].sum((1, 2))]
    assert dict(zip(samples, areas, strict=True)) == {f"{at}.png": at % 2 * 32 for at in range(10)} | {
        "1.png": 96
    }
    assert [row["label"] for row in samples.values()] == [str(int(area > 0)) for area in areas]


def test_all_problems_are_reported_at_once_and_can_be_skipped(tmp_path):
    mask = np.eye(32, dtype=np.uint8)
    files = pictures(f"images/{at}.png" for at in range(9)) | {f"masks/{at}.png": mask for at in range(1, 10)}
    files |= {"images/1.png": b"broken", "masks/2.png": mask[:20], "masks/3.png": b"broken"}
    with pytest.raises(UserError) as error:
        pack_files(tmp_path, files, task="segment")
    bad = ["images/0.png", "images/1.png", "images/2.png", "images/3.png", "masks/9.png"]
    assert [line.split(":")[0].strip() for line in str(error.value).splitlines()[1:-1]] == bad
    assert not (tmp_path / "out").exists()
    dataset, samples = pack_files(tmp_path, files, task="segment", skip_bad=True)
    assert len(samples) == 5 and list(rows(dataset.root / "left_out.csv")) == bad


def test_the_audit_shows_leaks_conflicts_and_names_as_text(tmp_path):
    files = two_classes(prefix="train/") | two_classes(3, "test/", 100)
    files["train/well/<b>.png"] = encoded(files["test/ill/0.png"], "JPEG", quality=90)
    dataset, samples = pack_files(tmp_path, files, positive=["ill"])
    assert (
        list(rows(dataset.root / "left_out.csv"))
        == list(files.keys() - samples.keys())
        == ["train/well/<b>.png"]
    )
    page = (dataset.root / "audit.html").read_text()
    assert "Leak: 1 of the 6 test" in page and "labels differ: 1." in page
    assert "&lt;b&gt;.png" in page and "<b>.png" not in page


@pytest.mark.slow
@pytest.mark.parametrize("brighter", [0, 60])
def test_a_shortcut_is_warned_of_only_if_there_is_one(tmp_path, capsys, brighter):
    files = {name: image // 2 + brighter * ("ill" in name) for name, image in two_classes(60).items()}
    dataset, _ = pack_files(tmp_path, files, positive=["ill"])
    assert ("Possible shortcut" in capsys.readouterr().out) == bool(brighter)
    assert "held-out AUC of" in (dataset.root / "audit.html").read_text()


def test_unlabelled_images_are_packed_for_training(tmp_path):
    files = pictures([f"{at}.png" for at in range(9)]) | {
        "=1+1.png": np.stack([picture(20), picture(21), picture(22)], -1)
    }
    dataset, samples = pack_files(tmp_path, files)
    assert [split.labels[Label.IGNORE] for split in dataset.splits.values()] == [9, 1, 0, 0]
    assert dataset.preprocessing.channels == 3 and "'=1+1.png" in samples


def test_a_folder_with_other_files_is_not_written_to(tmp_path):
    write_files(tmp_path / "out", {"train-000000.tar": b"mine"})
    with pytest.raises(UserError, match="is not a pack"):
        pack_files(tmp_path, two_classes(), positive=["ill"])
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b"mine"]


@pytest.mark.parametrize(
    ("module", "step", "size"), [(pack_module, "audit_page", 16), (publishing, "_duplicate", 8)]
)
def test_an_interrupted_pack_leaves_the_old_or_the_new_one_whole(tmp_path, monkeypatch, module, step, size):
    pack_files(tmp_path, two_classes(), positive=["ill"])
    write_files(tmp_path / "out", {"notes.txt": "mine"})
    names = {path.name for path in (tmp_path / "out").iterdir()}

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, step, interrupt)
        pack_files(tmp_path, {}, positive=["ill"], size=8)
    dataset = Dataset.open(tmp_path / "out")
    check_shards(dataset)
    assert everything(dataset, "train")["images"].shape[1] == size
    pack_files(tmp_path, {}, positive=["ill"])
    assert {path.name for path in (tmp_path / "out").iterdir()} == names


def foreign_shard(members: dict[str, bytes]) -> bytes:
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


def class_sorted_shards():
    return {
        f"part-{label}.tar": foreign_shard(
            {
                f"{'long' * 30}/{at}.{field}": content
                for at in range(100 * label, 100 * label + 100)
                for field, content in {
                    "jpg": encoded(picture(at)),
                    "json": json.dumps({"label": label, "patient_id": at // 2}).encode(),
                    "pkl": pickle.dumps(Unpickled()),
                }.items()
            }
        )
        for label in (0, 1)
    }


@pytest.mark.slow
def test_foreign_shards_are_indexed_where_they_lie_and_give_mixed_batches(tmp_path):
    shards = class_sorted_shards()
    dataset, samples = pack_files(tmp_path, shards, positive=["1"])
    assert not list(dataset.root.glob("*.tar"))
    assert all((tmp_path / "source" / name).read_bytes() == content for name, content in shards.items())
    seeds = [int(name.rpartition("/")[2].removesuffix(".jpg")) for name in samples]
    assert len({(seed // 2, row["split"]) for seed, row in zip(seeds, samples.values(), strict=True)}) == 100
    images = np.concatenate([everything(Dataset.open(dataset.root), split)["images"] for split in SPLITS])
    np.testing.assert_array_equal(images, [load_image(picture(seed), [16, 16], 1)[0] for seed in seeds])
    reader = reader_of(dataset, "train", False)
    batches = reader.stream(training_samples(len(reader), 16, 0, step) for step in range(20))
    assert all(0.15 < batch["labels"].mean() < 0.85 for batch in batches)


def test_foreign_shards_may_hold_masks(tmp_path):
    mask = np.kron(np.eye(2, dtype=np.uint8), np.ones((16, 16), np.uint8))
    members = {"png": lambda at: encoded(picture(at)), "mask.png": lambda at: encoded(mask * 7)}
    shard = foreign_shard({f"{at}.{field}": make(at) for at in range(8) for field, make in members.items()})
    pack_files(tmp_path, {"a.tar": shard}, task="segment", ambiguous=["0"], positive=["7"])
    masks = everything(Dataset.open(tmp_path / "out"), "train")["masks"]
    np.testing.assert_array_equal(masks[0], 2 - mask[::2, ::2])


def test_a_foreign_shard_cut_between_members_is_refused(tmp_path):
    shard = foreign_shard({f"{at}.png": encoded(picture(at)) for at in range(8)})
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        cut = tar.getmembers()[5].offset
    with pytest.raises(UserError, match=r"a\.tar is cut short"):
        pack_files(tmp_path, {"a.tar": shard[:cut]})


def command(*arguments):
    return [sys.executable, "-m", "pnpscale.pack", *arguments]


@pytest.mark.slow
def test_the_command_gives_the_same_pack_from_a_zip_and_with_processes(tmp_path):
    source = write_files(tmp_path / "in", two_classes(510))
    alone = pack_module.pack(PackConfig(source, str(tmp_path / "a"), positive=["ill"], workers=1))
    arguments = [f"source={shutil.make_archive(source, 'zip', source)}", f"out={tmp_path / 'b'}"]
    imports = subprocess.run(
        ["env", "PYTHONPROFILEIMPORTTIME=1", *command(*arguments, "positive=ill")],
        check=True,
        capture_output=True,
    ).stderr
    assert b"webdataset.writer" in imports and b"torch._C" not in imports and b" ray" not in imports
    assert Dataset.open(tmp_path / "b").fingerprint == alone.fingerprint
    refused = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert refused.returncode == 1 and refused.stderr.startswith("error: Say which")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_no_process_and_no_pack(tmp_path, ending):
    large = encoded(Image.fromarray(picture(0, 2000)), "JPEG")
    source = write_files(tmp_path / "in", {f"{at}.jpg": large for at in range(200)})
    with psutil.Popen(command(f"source={source}", f"out={tmp_path / 'out'}")) as process:
        while len(children := process.children()) < 3:  # two workers and the resource tracker
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(ending)
    _, alive = psutil.wait_procs(children, timeout=20)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert not (tmp_path / "out" / "dataset.json").exists()
