from concurrent.futures import ThreadPoolExecutor

import pytest

from pnpscale.system import outputs
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate, write_whole
from tests.s3 import s3_server

NAMES = ["table.csv", "masks"]


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, tmp_path):
    if request.param == "disk":
        yield locate(tmp_path / "out")
        return
    with s3_server() as s3:
        yield locate(f"{s3.url}/out")


def write(out, files, names=NAMES, inputs=()):
    with replacing(out, names, inputs) as folder:
        for name, content in files.items():
            write_whole(folder / name, content)


def content(out):
    names = (path.removeprefix(f"{out.path}/") for path in out.fs.find(out.path))
    return {name: (out / name).read_bytes() for name in names if name != ".table.csv.written"}


def test_a_rerun_replaces_all_of_its_own_and_nothing_else(out):
    write_whole(out / "notes.txt", b"mine")
    write(out, {"table.csv": b"1", "masks/a": b"1", "masks/deep/b": b"1"})
    write(out, {"table.csv": b"2", "masks/c": b"2"})
    assert content(out) == {"notes.txt": b"mine", "table.csv": b"2", "masks/c": b"2"}
    write(out, {"table.csv": b"3"}, NAMES[:1])
    assert content(out) == {"notes.txt": b"mine", "table.csv": b"3"}


@pytest.mark.parametrize(
    ("name", "message"), [("masks/mine", "did not write it"), ("masks/a", "edited"), ("table.csv", "edited")]
)
def test_what_a_user_has_added_or_edited_stays(out, name, message):
    write(out, {"table.csv": b"1", "masks/a": b"1"})
    write_whole(out / name, b"m")
    before = content(out)
    with pytest.raises(UserError, match=message):
        write(out, {"table.csv": b"2"})
    assert content(out) == before


def test_a_failure_leaves_the_earlier_output_whole(out):
    write(out, before := {"table.csv": b"1", "masks/a": b"1"})
    with pytest.raises(KeyboardInterrupt), replacing(out, NAMES, []) as folder:
        (folder / "table.csv").write_bytes(b"2")
        raise KeyboardInterrupt
    assert content(out) == before


def test_a_rerun_follows_a_kill_in_mid_swap(out, monkeypatch):
    write(out, {"table.csv": b"1", "masks/a": b"1"})
    swap = outputs._swap

    def killed(staged, *arguments):
        (staged / "table.csv").unlink()
        swap(staged, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "_swap", killed)
        write(out, {"table.csv": b"2", "masks/b": b"2"})
    write(out, last := {"table.csv": b"3", "masks/c": b"3"})
    assert content(out) == last


def test_a_second_command_is_refused(out):
    with replacing(out, NAMES, []) as folder:
        with pytest.raises(UserError, match="in use by process"):
            write(out, {"table.csv": b"2"})
        (folder / "table.csv").write_bytes(b"1")
    assert content(out) == {"table.csv": b"1"}


@pytest.mark.parametrize("source", ["out/table.csv", "link/masks", "link/masks/../table.csv"])
def test_an_input_is_never_replaced(tmp_path, source):
    write(out := locate(tmp_path / "out"), {"table.csv": b"1", "masks/a": b"1"})
    (tmp_path / "link").symlink_to(out.path)
    with pytest.raises(UserError, match="is an input"):
        write(out, {"table.csv": b"2"}, inputs=[f"{tmp_path}/{source}"])


def test_runs_that_share_a_file_may_write_it_at_once(tmp_path):
    path, content = locate(tmp_path / "encoder"), bytes(2**20)

    def write_and_read(_):
        write_whole(path, content, shared=True)
        return path.read_bytes() == content

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_and_read, range(40)))
    assert list(tmp_path.iterdir()) == [tmp_path / "encoder"]
