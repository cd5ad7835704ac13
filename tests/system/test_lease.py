import contextlib
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pnpscale.system import lease as leases
from pnpscale.system.errors import UserError
from pnpscale.system.lease import NAME, Lease
from pnpscale.system.storage import locate
from tests.cluster.processes import Program
from tests.s3 import s3_server

WORKER = """
import sys, time
from pnpscale.system.lease import follow
from pnpscale.system.storage import locate
stop_requested = follow(locate(sys.argv[1]), sys.argv[2], float(sys.argv[3]), 0.01)
print("following", flush=True)
while not stop_requested():
    time.sleep(0.01)
"""


@pytest.fixture
def folder(tmp_path):
    return locate(tmp_path)


@pytest.fixture
def bucket():
    with s3_server() as s3:
        yield locate(s3.url) / "run"


def before_next_write(monkeypatch, action):
    """Runs `action` after the lease has been read and before it is written."""
    write = leases._write

    def late(*arguments):
        monkeypatch.setattr(leases, "_write", write)
        action()
        return write(*arguments)

    monkeypatch.setattr(leases, "_write", late)


def holder(folder):
    return json.loads((folder / NAME).read_bytes())["command"]


def worker(folder, term, seconds=600):
    program = Program(sys.executable, "-c", WORKER, str(folder), term, str(seconds))
    program.wait_until(lambda: program.out, 0.02)
    return program


def abandoned(folder):
    """Leaves the lease of a cluster's killed command, and returns its term."""
    with Lease(folder, 0.3, private=False) as lease:
        term, content = lease.new_term(), (folder / NAME).read_bytes()
    (folder / NAME).write_bytes(content)
    return term


def test_a_live_lease_keeps_others_out_and_an_abandoned_one_expires(folder, capsys):
    with Lease(folder, 3, private=False), pytest.raises(UserError, match="is in use by process"):
        Lease(folder).__enter__()
    assert not (folder / NAME).exists()
    abandoned(folder)
    capsys.readouterr()
    with Lease(folder):
        assert "Waiting up to 0.3 s" in capsys.readouterr().out


def test_of_commands_that_start_together_one_gets_the_place(folder):
    def take(_):
        with contextlib.suppress(UserError):
            return Lease(folder).__enter__()

    with ThreadPoolExecutor(8) as threads:
        (winner,) = filter(None, threads.map(take, range(8)))
    assert winner.new_term() == json.loads((folder / NAME).read_text())["term"]
    (folder / NAME).write_text('{"command": "another"}')
    with pytest.raises(UserError, match="Another command has taken over"):
        winner.renew()
    winner.__exit__()


@pytest.mark.slow
def test_on_s3_a_stalled_renewal_does_not_overwrite_the_next_holder(bucket, monkeypatch):
    with Lease(bucket, 600) as stalled:
        assert stalled.new_term() == json.loads((bucket / NAME).read_bytes())["term"]
        before_next_write(monkeypatch, lambda: (bucket / NAME).write_text('{"command": "next"}'))
        with pytest.raises(UserError, match="Another command has taken over"):
            stalled.renew()
    assert holder(bucket) == "next"


@pytest.mark.slow
def test_on_s3_one_of_two_commands_takes_over_an_abandoned_lease(bucket, monkeypatch):
    abandoned(bucket)
    with contextlib.ExitStack() as stack:
        quicker = Lease(bucket, 600)
        before_next_write(monkeypatch, lambda: stack.enter_context(quicker))
        with pytest.raises(UserError, match="is in use by process"):
            Lease(bucket, 600).__enter__()
        assert quicker.new_term() == json.loads((bucket / NAME).read_bytes())["term"]
    assert not (bucket / NAME).exists()


@pytest.mark.slow
def test_on_s3_a_command_is_not_put_off_by_its_own_late_write_or_a_deleted_lease(bucket, monkeypatch):
    file = bucket / NAME
    with Lease(bucket, 600) as lease:
        for mishap in (lambda: file.write_bytes(file.read_bytes() + b" "), file.unlink):
            before_next_write(monkeypatch, mishap)
            assert lease.new_term() == json.loads(file.read_bytes())["term"]


def test_renewals_go_on_after_an_error_of_the_stores_own(folder, monkeypatch):
    class HttpError(Exception):
        """As gcsfs's, which is no OSError."""

    failed = threading.Event()

    def fail():
        failed.set()
        raise HttpError

    with Lease(folder, 0.3):
        before_next_write(monkeypatch, fail)
        assert failed.wait(30)
        before, deadline = (folder / NAME).read_bytes(), time.monotonic() + 30
        while (folder / NAME).read_bytes() == before:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.slow
def test_a_worker_exits_when_it_is_replaced_and_returns_when_it_is_asked_to(folder):
    with (
        Lease(folder, 600, private=False) as lease,
        worker(folder, lease.new_term()) as old,
        worker(folder, lease.new_term()) as new,
    ):
        assert old.finish()[::2] == (1, "This worker exits: its command has ended or replaced it.\n")
        lease.request_stop()
        assert new.finish()[0] == 0


@pytest.mark.slow
def test_the_worker_of_a_silent_command_exits(folder):
    with worker(folder, abandoned(folder), seconds=0.9) as orphan:
        assert orphan.finish()[::2] == (1, "This worker exits: its command shows no sign of life.\n")
