"""Jobs on a real head with further nodes, which share only an S3 server."""

import json
import shutil
import signal
import threading
from types import SimpleNamespace

import pytest

import pnpscale
from pnpscale.config.cli import parse
from pnpscale.config.deploy import PredictConfig
from pnpscale.config.pack import PackConfig
from pnpscale.deploy.predict import write_predictions
from pnpscale.packing.pack import pack
from pnpscale.system.storage import locate
from tests.cluster.processes import RAY, ROOT, Cluster, command_line, last_checkpoint, last_step
from tests.data.examples import encoded, rows, two_classes
from tests.harness import EAGER, SMALL, edits_made, lines, losses
from tests.s3 import s3_server

pytestmark = pytest.mark.slow
SECRET = "it's-a-$ecret-0123456789"


@pytest.fixture(scope="module")
def site(phantoms):
    with s3_server() as s3, Cluster({"PNPSCALE_STORAGE": s3.url}) as cluster:
        bucket = locate(s3.url)
        for file in phantoms.iterdir():
            (bucket / "phantoms" / file.name).write_bytes(file.read_bytes())
        cluster.add_node()
        yield SimpleNamespace(s3=s3, bucket=bucket, cluster=cluster)


def refusal(cluster, *keys):
    with cluster.submit("train", *SMALL, "data.path=phantoms", *keys) as job:
        status, out, _ = job.finish()
    assert status == 1
    assert "Traceback" not in out
    return out


def test_a_cluster_that_is_too_small_or_does_not_grow_is_a_message(site):
    kinds = {"head": {"resources": {"CPU": 0}}, "worker": {"resources": {"CPU": 2}, "max_workers": 2}}
    launched = {"head_node_type": "head", "available_node_types": kinds}  # as `ray up` leaves it
    (site.cluster.home / "ray_bootstrap_config.yaml").write_text(json.dumps(launched))
    assert "needs 5 CPUs, one per worker, and there can be at most 4" in refusal(site.cluster, "workers=5")
    assert "of the 3 CPUs that the run needs are free. Lower" in refusal(
        site.cluster, "workers=3", "cluster.wait_seconds=2"
    )


def test_preflight_names_a_node_with_other_versions_or_no_credentials(site, tmp_path):
    installed = tmp_path / "deepspeed-0.1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    odd = {"PYTHONPATH": str(tmp_path), "AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    with site.cluster.add_node(environment=odd):
        assert "has deepspeed 0.1, and the driver has" in refusal(site.cluster)
        shutil.rmtree(installed)
        assert "cannot write s3://" in refusal(site.cluster)


def test_an_elastic_run_grows_outlives_a_node_and_saves_when_stopped(site):
    cluster, folder = site.cluster, site.bucket / "runs/it's $elastic"
    keys = "workers=2", "cluster.min_workers=1", "cluster.lease_seconds=9", "train.steps=1000000"
    arguments = "train", *SMALL, "data.path=phantoms", "run.dir=runs/it's $elastic", *keys
    with cluster.submit(*arguments, WANDB_API_KEY=SECRET) as job:
        job.wait_until(lambda: "Starting 1 of 2" in job.out)
        with cluster.add_node() as node:
            job.wait_until(lambda: "Starting 2 of 2" in job.out)
            job.wait_for_steps(folder, beyond=last_step(folder))
            assert len(node.workers()) == 1
            (driver,) = (each for each in cluster.head.processes() if each.cmdline()[:2] == ["python", "-m"])
            assert driver.environ()["WANDB_API_KEY"] == SECRET
        job.wait_until(lambda: job.out.count("Starting 1 of 2") > 1)
        job.wait_for_steps(folder, beyond=last_step(folder))
        job.process.send_signal(signal.SIGINT)
        status, out, error = job.finish()
    assert status == 128 + signal.SIGTERM
    assert "Passing on: " in out
    assert "WANDB_API_KEY" in out
    logs = [log.read_text(errors="replace") for log in cluster.home.rglob("session_2*/logs/*.*")]
    assert SECRET not in "".join([out, error, (folder / "train.log").read_text(), *logs])
    steps = [line["step"] for line in lines(folder / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    assert last_checkpoint(folder) == steps[-1]


def test_ray_job_submit_trains_on_two_nodes_as_one_process_does(site, one_rank, phantoms, tmp_path):
    run = *SMALL, *EAGER, "train.steps=20", "device=cpu"
    reference, before = one_rank.train(phantoms, tmp_path, *run), set(site.bucket.glob("runs/*"))
    site.s3.refusals = site.s3.drops = 2
    command = "python", "-m", "pnpscale.train", "data.path=phantoms", "workers=2", *run
    with (
        site.cluster.add_node(),
        site.cluster.run(*RAY, "job", "submit", "--working-dir", ROOT, "--", *command) as job,
    ):
        status, out, _ = job.finish()
    assert status == 0, out
    (folder,) = set(site.bucket.glob("runs/*")) - before
    assert site.s3.refusals == site.s3.drops == 0
    assert losses(folder) == pytest.approx(losses(reference), abs=1e-4)
    assert edits_made(folder) == edits_made(reference)
    assert pnpscale.load(folder / "model").band.certified


def test_pack_train_and_predict_outlive_a_node_and_give_what_one_process_does(site, tiny, tmp_path):
    cluster, bucket, s3 = site.cluster, site.bucket, site.s3
    files = two_classes(80)
    for name, image in files.items():
        (bucket / "raw" / name).write_bytes(encoded(image))
    (bucket / "vit.safetensors").write_bytes(locate(tiny[1].partition("=")[2]).read_bytes())
    flowing, s3.suffix = threading.Event(), ".png"
    s3.before_download = lambda: len(s3.ranges) < 40 or flowing.wait()

    def submitted(command, *keys):
        return cluster.run(*RAY, "job", "submit", "--", "python", "-m", f"pnpscale.{command}", *keys)

    def nodes_at_work():
        return [
            node
            for node in cluster.nodes
            if any("MapBatches" in command_line(each) for each in node.processes())
        ]

    def despite_a_lost_node(*arguments):
        """Downloads hang part of the way through, and a node that has a task in hand dies."""
        flowing.clear()
        s3.ranges.clear()
        cluster.add_node()
        with submitted(*arguments) as job:
            job.wait_until(lambda: len(s3.ranges) >= 40 and nodes_at_work())
            nodes_at_work()[-1].kill()  # Ray may give a single task to either
            flowing.set()
            status, out, _ = job.finish()
        assert status == 0, out
        assert len(s3.ranges) < 1.5 * len(files), "more than the lost node's work was repeated"

    keys = "source=raw", "positive=ill", "size=32", "group=none"
    despite_a_lost_node("pack", *keys, "out=packed")
    alone = pack(parse("pack", PackConfig, [*keys, f"source={s3.url}/raw", f"out={tmp_path}/packed"]))
    for path in alone.root.iterdir():
        assert (bucket / "packed" / path.name).read_bytes() == path.read_bytes()

    cached = tiny[0], "model.backbone_file=vit.safetensors", "model.tokens=4", f"run.cache={s3.url}/cache"
    with submitted("train", *SMALL, *cached, "data.path=packed", "run.dir=model", "train.steps=40") as job:
        assert job.finish()[0] == 0, job.out
    assert len(list(bucket.glob("cache/tokens-*/*.npy"))) == 3  # one task for each view

    despite_a_lost_node("predict", "model=model", "source=raw", "out=answers")
    write_predictions(PredictConfig(f"{s3.url}/model", f"{s3.url}/raw", str(tmp_path)))
    spread, own = (rows(folder / "predictions.csv") for folder in (bucket / "answers", tmp_path))
    assert list(spread) == list(own)
    for name, row in own.items():
        assert float(spread[name].pop("probability")) == pytest.approx(
            float(row.pop("probability")), abs=1e-6
        )
    assert spread == own
