"""The cloud configs, against Ray's schema and launcher and a mock AWS (moto). No cloud is contacted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from infra import cluster
from pnpscale.config.cli import parse
from pnpscale.config.train import TrainConfig

ROOT = Path(__file__).parents[2]
SHARED = ["--image=registry.example/pnpscale:1", "--bucket=scans", "--ssh-from=203.0.113.7", "--max-nodes=8"]


def settings(*arguments):
    return vars(cluster.parser().parse_args(["up", *arguments, *SHARED]))


def checked(config):
    """With Ray's defaults filled in, as `ray up` would use it."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(config)
    validate_config(config)
    text = json.dumps(config)
    assert not any(unwanted in text for unwanted in ("${", "0.0.0.0", "pip install"))
    assert config["auth_mode"] == "token"
    assert config["idle_timeout_minutes"] <= 10
    assert [config["available_node_types"]["gpu"][key] for key in ("min_workers", "max_workers")] == [0, 8]
    return config


@pytest.fixture
def aws(tmp_path, monkeypatch):
    import boto3
    from moto import mock_aws

    monkeypatch.setenv("HOME", str(tmp_path))  # Ray saves an SSH key there
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ENDPOINT_URL", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    with mock_aws():
        yield boto3.Session(region_name="us-east-1")


@pytest.mark.slow
def test_ray_launches_on_aws_with_our_firewall_and_roles_and_down_removes_them(aws):
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    ec2, iam = aws.client("ec2"), aws.resource("iam")
    chosen = settings("aws", "--region=us-east-1", f"--ami={ec2.describe_images()['Images'][0]['ImageId']}")
    config = checked(cluster.ray_config(chosen | cluster.create_stack(chosen)))
    config = AWSNodeProvider.bootstrap_config(AWSNodeProvider.fillout_available_node_types_resources(config))
    kinds = config["available_node_types"]
    assert (kinds["head"]["resources"]["CPU"], kinds["gpu"]["resources"]["GPU"]) == (0, 4)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    for kind in kinds.values():
        provider.create_node(kind["node_config"], {}, 1)
    nodes = list(aws.resource("ec2").instances.all())
    assert {node.instance_type: node.instance_lifecycle for node in nodes} == {
        "m6i.xlarge": None,
        "g6.12xlarge": "spot",
    }

    (group,) = {group["GroupId"] for node in nodes for group in node.security_groups}
    rules = aws.resource("ec2").SecurityGroup(group).ip_permissions
    outside = [(rule.get("ToPort"), source["CidrIp"]) for rule in rules for source in rule["IpRanges"]]
    assert outside == [(22, "203.0.113.7/32")]
    assert [pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]] == [group]
    assert len({node.iam_instance_profile["Arn"] for node in nodes}) == 2
    assert len(list(iam.roles.all())) == 2  # Ray added none of its own

    provider.terminate_nodes([node.id for node in nodes])
    cluster.delete_stack(chosen)
    assert not list(iam.roles.all())
    assert group not in [found["GroupId"] for found in ec2.describe_security_groups()["SecurityGroups"]]


@pytest.mark.slow
def test_a_foreign_stack_of_the_same_name_is_left_alone(aws):
    stacks, template = aws.client("cloudformation"), {"Resources": {"Theirs": {"Type": "AWS::S3::Bucket"}}}
    stacks.create_stack(StackName="pnpscale", TemplateBody=json.dumps(template))
    for action in (cluster.create_stack, cluster.delete_stack):
        with pytest.raises(SystemExit, match="not pnpscale's"):
            action(settings("aws", "--region=us-east-1", "--ami=ami-1"))
    assert aws.client("s3").list_buckets()["Buckets"]


@pytest.mark.slow
def test_the_stack_is_valid_and_allows_one_bucket():
    path = ROOT / "infra/aws/stack.yaml"
    subprocess.run([Path(sys.executable).with_name("cfn-lint"), path], check=True)
    resources = yaml.safe_load(path.read_text())["Resources"]
    assert "s3:" not in json.dumps([resources["HeadRole"], resources["WorkerRole"]])
    statements = resources["NodePolicy"]["Properties"]["PolicyDocument"]["Statement"]
    on_s3 = [statement["Resource"]["Fn::Sub"] for statement in statements if "s3:" in statement["Action"][0]]
    assert [resource.partition(":::")[2] for resource in on_s3] == ["${Bucket}", "${Bucket}/*"]


def test_the_gcp_config_fits_rays_schema_and_uses_its_own_network_and_accounts():
    config = checked(cluster.ray_config(settings("gcp", "--project=lab", "--zone=europe-west4-a")))
    head, gpu = (config["available_node_types"][kind]["node_config"] for kind in ("head", "gpu"))
    assert (gpu["scheduling"]["provisioningModel"], "scheduling" in head) == ("SPOT", False)
    for node, role in ((head, "head"), (gpu, "worker")):
        assert node["serviceAccounts"][0]["email"] == f"pnpscale-{role}@lab.iam.gserviceaccount.com"
        assert node["networkInterfaces"][0]["subnetwork"].endswith("/europe-west4/subnetworks/pnpscale")
    assert "--env PNPSCALE_STORAGE=gs://scans" in config["docker"]["run_options"]


@pytest.mark.parametrize(
    "mistake", ["--ssh-from=0.0.0.0/0", "--bucket=s3://scans", "--image=a b", "--name=../a"]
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
    cuda = ".".join(pinned["cuda-toolkit"].split(".")[:2])
    assert f"FROM nvidia/cuda:{cuda}." in (ROOT / "infra/Dockerfile").read_text()
    for line in (ROOT / "infra/requirements.txt").read_text().splitlines()[1:]:
        name, version = line.split("==")
        assert pinned.get(name, version) == version


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    scripts = [".ci/run", "infra/gcp/project.sh", "infra/slurm.sbatch"]
    subprocess.run(["shellcheck", *scripts], cwd=ROOT, check=True)
