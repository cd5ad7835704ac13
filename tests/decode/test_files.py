import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from pnpscale.decode.files import SourceFile, list_images
from pnpscale.system.errors import UserError
from pnpscale.system.storage import csv_text
from tests.data.examples import write_files

IMAGES = {"a/x.y z.PNG": b"1", "a/é.Jpeg": b"22", "b/1.2.840.7": bytes(128) + b"DICM", "c[1]/d.tif": b"333"}
OTHERS = ["__MACOSX/a/x.png", "a/._x.png", "a/Thumbs.db", ".ipynb_checkpoints/x.png", "LICENSE", "notes.txt"]


@pytest.mark.parametrize("zipped", [False, True])
def test_images_are_listed_in_order_without_litter(tmp_path, zipped):
    source = write_files(tmp_path / "in", IMAGES | dict.fromkeys(OTHERS, b"other"))
    files = list_images(shutil.make_archive(source, "zip", source) if zipped else source)
    assert [file.name for file in files] == list(IMAGES)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(SourceFile.read, files * 20)) == list(IMAGES.values()) * 20


def test_accents_survive_a_zip_that_does_not_declare_them(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("folder\\XX.png", b"1")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"XX", "é".encode()))
    assert [(file.name, file.read()) for file in list_images(str(tmp_path / "a.zip"))] == [
        ("folder/é.png", b"1")
    ]


def test_linked_folders_are_followed_but_not_in_a_circle(tmp_path):
    write_files(tmp_path, {"elsewhere/a.png": b"1", "in/b.png": b"2"})
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/circle").symlink_to(tmp_path / "in")
    assert [file.name for file in list_images(str(tmp_path / "in"))] == ["b.png", "link/a.png"]


def test_a_single_file_is_listed_by_its_name(tmp_path):
    write_files(tmp_path, {"a.png": b"1"})
    assert [file.name for file in list_images(str(tmp_path / "a.png"))] == ["a.png"]


@pytest.mark.parametrize(
    ("name", "reason"), [("absent", "does not exist"), ("text", "holds no"), ("cut.zip", "cut short")]
)
def test_an_unusable_source_is_refused(tmp_path, name, reason):
    write_files(tmp_path, {"text/a.txt": "a", "cut.zip": b"PK\3\4"})
    with pytest.raises(UserError, match=reason):
        list_images(str(tmp_path / name))


def test_an_unknown_protocol_is_refused():
    with pytest.raises(UserError, match="cannot be opened"):
        list_images("nosuch://bucket/images")


def test_only_formulas_are_changed_for_csv():
    assert [csv_text(name) for name in ("a-b=c.png", "=1+1.png", "@x")] == ["a-b=c.png", "'=1+1.png", "'@x"]
