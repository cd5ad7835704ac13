"""What does not depend on one cloud: the flags, the registry, the image and the RayJob."""

import shutil
import subprocess

import pytest
import yaml

from infra import cluster, registry
from infra.common import Findings
from pnpscale.cluster import supply
from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig
from tests.infra.launcher import DIGEST, ROOT, SHARED, registry_server


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("ubuntu", ("docker.io", "library/ubuntu", "latest")),
        ("lab/pnpscale:1", ("docker.io", "lab/pnpscale", "1")),
        ("hub.example:5000/a/b:1@sha256:f0", ("hub.example:5000", "a/b", "sha256:f0")),
    ],
)
def test_an_images_name_is_read_as_docker_reads_it(image, parts):
    assert registry.split(image) == parts


def test_a_public_image_is_pinned_and_a_private_or_missing_one_refused(monkeypatch):
    found = Findings()
    with registry_server(monkeypatch) as host:
        for name in ("public:1", "private:1", "public:2"):
            registry.check(f"{host}/{name}", found, "ECR")
        assert found.facts == {"pinned_image": f"{host}/public@{DIGEST}"}
        registry.check(f"{host}/private:1", found, "ECR", token="owner")
        assert found.facts == {"pinned_image": f"{host}/private@{DIGEST}"}
    private, missing = found.problems
    assert f"nodes have no login for {host}. Push it to ECR" in private
    assert f"There is no image {host}/public:2" in missing


def test_a_wait_for_a_clouds_nodes_ends_with_a_word_on_spot_quota(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(supply, "private_scratch", lambda: None)
    assert "quota" not in supply.advice("GPU")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: aws}")
    assert "spot GPU quota is 0" in supply.advice("GPU")


@pytest.mark.parametrize(
    "mistake", ["--ssh-from=0.0.0.0/0", "--bucket=s3://scans", "--image=a b", "--name=../a", "--max-nodes=-1"]
)
def test_an_unsafe_setting_is_refused(mistake, capsys):
    with pytest.raises(SystemExit):
        cluster.parser().parse_args(["up", "aws", "--region=us-east-1", *SHARED, mistake])
    assert f"argument {mistake.partition('=')[0]}:" in capsys.readouterr().err


def test_the_rayjob_and_the_image_match_the_package():
    pinned = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    _, job, _ = yaml.safe_load_all((ROOT / "infra/rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == pinned["ray"]
    assert parse("train", TrainConfig, job["spec"]["entrypoint"].split()[3:]).run.dir
    assert job["spec"]["backoffLimit"] == 0  # or each mistake would get new clusters
    assert "--extra onnx" in (ROOT / "infra/Dockerfile").read_text()
    cuda = ".".join(pinned["cuda-toolkit"].split(".")[:2])
    assert f"FROM nvidia/cuda:{cuda}." in (ROOT / "infra/Dockerfile").read_text()
    for line in (ROOT / "infra/requirements.txt").read_text().splitlines()[1:]:
        name, version = line.split("==")
        assert pinned.get(name, version) == version


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    scripts = [".ci/run", "infra/slurm.sbatch"]
    subprocess.run(["shellcheck", *scripts], cwd=ROOT, check=True)
