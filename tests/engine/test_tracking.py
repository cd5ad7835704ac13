"""The real wandb client, offline and against a server that refuses it."""

import os
import socket

import pytest

from tests.harness import EAGER, job, summary

pytestmark = pytest.mark.slow
RUN = ["train.steps=16", *EAGER, "wandb.project=trial", "wandb.group=study-1", "run.report=true"]


def train(job, environment, stop=False):
    from pnpscale.engine import tracking
    from pnpscale.engine.loop import train

    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(tracking, "LAST_WAIT", 3 if environment["WANDB_MODE"] == "online" else 60)
        train(job, lambda: stop)
        if environment["WANDB_MODE"] == "offline":
            import wandb

            wandb.teardown()


def sent(folder):
    return [path.read_bytes() for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def test_one_run_per_job_continues_on_resume_and_holds_nothing_private(two_ranks, phantoms, tmp_path):
    for stop in (True, False):
        two_ranks.run(train, job(phantoms, tmp_path, *RUN), {"WANDB_MODE": "offline"}, stop)
    first, second = sent(tmp_path)
    assert {path.name for path in tmp_path.glob("wandb/*/*.wandb")} == {
        f"run-{(tmp_path / 'wandb-id').read_text()}.wandb"
    }
    assert b"study-1" in first
    assert all(word in second for word in (b"val_auc", b"edits/prune/", b"undecided"))
    assert not any(private in first + second for private in (os.fsencode(phantoms), b"test 1", b"image-file"))
    assert not list(tmp_path.glob("wandb/*/files/media/images"))


def test_the_paths_of_an_earlier_run_and_of_a_cache_are_not_sent(one_rank, phantoms, tmp_path):
    earlier = one_rank.train(phantoms, tmp_path / "secret-cohort", "train.steps=2")
    keys = f"init={earlier}", f"run.cache={earlier}-cache"
    one_rank.run(train, job(phantoms, tmp_path / "run", *RUN, *keys), {"WANDB_MODE": "offline"})
    (content,) = sent(tmp_path / "run")
    assert b"backbone" in content
    assert b"secret-cohort" not in content
    assert socket.gethostname().encode() not in content or len(socket.gethostname()) < 5


def test_images_go_only_when_asked_for_and_nothing_by_default(one_rank, phantoms, tmp_path):
    one_rank.run(train, job(phantoms, tmp_path / "on", *RUN, "wandb.images=true"), {"WANDB_MODE": "offline"})
    assert list(tmp_path.glob("on/wandb/*/files/media/images/*"))
    one_rank.train(phantoms, tmp_path / "off", "train.steps=2")
    assert not list(tmp_path.glob("off/wandb*"))


@pytest.mark.parametrize("key", ["", "0" * 40])
def test_training_ends_without_a_key_or_an_answer(one_rank, phantoms, tmp_path, key):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        environment = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": url,
            "WANDB_API_KEY": key,
            "NETRC": os.devnull,
        }
        one_rank.run(train, job(phantoms, tmp_path, *RUN), environment)
    assert summary(tmp_path)["steps"] == 16
