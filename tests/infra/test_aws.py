"""check, up and down against a mock AWS (moto), with Ray's own code to launch nodes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from infra import cluster
from infra.aws.resources import security_groups
from tests.infra.launcher import ROOT, Launcher

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Tried to parse AWS")]
IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/pnpscale"
AWS = "aws", "--region=us-east-1", f"--image={IMAGE}:1"


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    return Launcher(tmp_path, monkeypatch)


@pytest.fixture
def quotas(monkeypatch):
    """moto knows none of EC2's."""
    from moto.servicequotas.models import ServiceQuotasBackend

    values = {"L-3819A6DF": 10_000, "L-7212CCBC": 10_000}
    monkeypatch.setattr(
        ServiceQuotasBackend,
        "get_service_quota",
        lambda _, service_code, quota_code: {"Value": values[quota_code]},
    )
    return values


@pytest.fixture
def networks(monkeypatch):
    """moto's CloudFormation ignores MapPublicIpOnLaunch, and deletes no route table."""
    from moto.ec2.models.route_tables import RouteTable
    from moto.ec2.models.subnets import Subnet

    create = Subnet.create_from_cloudformation_json

    def create_subnet(name, resource, *arguments, **keywords):
        subnet = create(name, resource, *arguments, **keywords)
        subnet.map_public_ip_on_launch = resource["Properties"].get("MapPublicIpOnLaunch", False)
        return subnet

    def delete_table(table, *_):
        del table.ec2_backend.route_tables[table.id]

    monkeypatch.setattr(Subnet, "create_from_cloudformation_json", create_subnet)
    monkeypatch.setattr(RouteTable, "delete", delete_table, raising=False)


@pytest.fixture
def aws(launcher, quotas, networks, monkeypatch):
    import boto3
    from moto import mock_aws
    from ray.autoscaler._private.aws.utils import client_cache, resource_cache

    from infra.aws import check

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ENDPOINT_URL", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(check, "AMI", "/latest/ami-id")  # AWS's own cannot be written
    client_cache.cache_clear()
    resource_cache.cache_clear()
    with mock_aws():
        aws = boto3.Session(region_name="us-east-1")
        aws.client("s3").create_bucket(Bucket="scans")
        aws.client("ecr").create_repository(repositoryName="pnpscale")
        publish(aws, 0)
        yield aws


def publish(aws, number):
    """A new machine image, and a new container image under the same tag."""
    from infra.aws.check import AMI

    ami = aws.client("ec2").describe_images()["Images"][number]["ImageId"]
    aws.client("ssm").put_parameter(Name=AMI, Value=ami, Type="String", Overwrite=True)
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "layers": [{"digest": f"sha256:{number:064}", "size": 1}],
    }
    aws.client("ecr").put_image(repositoryName="pnpscale", imageTag="1", imageManifest=json.dumps(manifest))


def launch(config):
    """A head and a worker, as Ray starts them. Returns its config for each."""
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
    from ray.autoscaler._private.commands import try_logging_config

    config = AWSNodeProvider.bootstrap_config(AWSNodeProvider.fillout_available_node_types_resources(config))
    try_logging_config(config)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    for kind in config["available_node_types"].values():
        provider.create_node(kind["node_config"], {}, 1)
    return config["available_node_types"]


def running(aws):
    return [node for node in aws.resource("ec2").instances.all() if node.state["Name"] != "terminated"]


def test_ray_launches_in_one_zone_with_our_firewall_and_roles_and_down_removes_them(aws, launcher):
    ec2, iam = aws.resource("ec2"), aws.resource("iam")
    launcher.run("up", *AWS)
    kinds = launch(config := launcher.config())
    assert (kinds["head"]["resources"]["CPU"], kinds["gpu"]["resources"]["GPU"]) == (0, 4)
    assert config["docker"]["image"].startswith(f"{IMAGE}@sha256:")
    nodes = running(aws)
    assert {node.instance_type: node.instance_lifecycle for node in nodes} == {
        "m6i.xlarge": None,
        "g6.12xlarge": "spot",
    }
    (subnet,) = {node.subnet_id for node in nodes}
    assert ec2.Subnet(subnet).availability_zone == config["provider"]["availability_zone"]

    (group,) = security_groups(nodes[0])
    assert security_groups(nodes[1]) == {group}
    rules = ec2.SecurityGroup(group).ip_permissions
    outside = [(rule.get("ToPort"), source["CidrIp"]) for rule in rules for source in rule["IpRanges"]]
    assert outside == [(22, "203.0.113.7/32")]
    assert [pair["GroupId"] for rule in rules for pair in rule["UserIdGroupPairs"]] == [group]
    assert len({node.iam_instance_profile["Arn"] for node in nodes}) == 2
    assert len(list(iam.roles.all())) == 2  # Ray added none of its own, and no key
    assert not [key for key in ec2.key_pairs.all() if key.name != "pnpscale-pnpscale"]

    tags = [{"ResourceType": "instance", "Tags": [{"Key": "ray-cluster-name", "Value": "pnpscale"}]}]
    strangers = ec2.create_instances(
        ImageId=nodes[0].image_id, MinCount=1, MaxCount=1, TagSpecifications=tags
    )
    launcher.run("down")
    assert running(aws) == strangers
    assert not list(iam.roles.all())
    assert not aws.client("cloudformation").describe_stacks()["Stacks"]
    assert group not in [found.id for found in ec2.security_groups.all()]
    assert [network.is_default for network in ec2.vpcs.all()] == [True]
    assert not [file for file in Path.home().rglob("*") if file.is_file()]
    assert [bucket.name for bucket in aws.resource("s3").buckets.all()] == ["scans"]
    assert "was not created from this computer" in launcher.refusal("up", *AWS)


@pytest.mark.parametrize(
    ("machine", "cards"),
    [
        ("g6.xlarge", ["interface"]),
        ("g6.12xlarge", ["efa"]),
        ("p5.48xlarge", ["efa"] + ["efa-only"] * 31),
        ("p6-b300.48xlarge", ["interface"] + ["efa-only"] * 16),
    ],
)
def test_a_worker_gets_every_efa_of_its_machine_and_a_way_out(aws, launcher, machine, cards, capsys):
    ec2 = aws.client("ec2")
    launcher.run("up", *AWS, f"--machine={machine}")
    config = launcher.config()
    interfaces = launch(config)["gpu"]["node_config"]["NetworkInterfaces"]
    assert [(each["NetworkCardIndex"], each["InterfaceType"]) for each in interfaces] == [*enumerate(cards)]
    has_efa, has_nat = cards != ["interface"], len(cards) > 1
    assert ("--device /dev/infiniband" in config["docker"]["worker_run_options"]) == has_efa
    assert ("has no EFA" in capsys.readouterr().out) != has_efa
    assert interfaces[0].get("AssociatePublicIpAddress", False) != has_nat
    assert len(ec2.describe_nat_gateways()["NatGateways"]) == has_nat
    subnets = ec2.describe_subnets(SubnetIds=list({node.subnet_id for node in running(aws)}))["Subnets"]
    assert len({subnet["AvailabilityZone"] for subnet in subnets}) == 1


def test_a_repeated_up_keeps_the_head_and_its_jobs(aws, launcher, capsys):
    launcher.run("up", *AWS)
    first = launcher.config()
    publish(aws, 1)
    launcher.run("up", *AWS, "--max-nodes=3")
    first["max_workers"] = first["available_node_types"]["gpu"]["max_workers"] = 3
    assert launcher.config() == first
    assert ["--no-restart" in call for call in launcher.ray_calls()] == [False, True]
    assert "The cluster keeps its image" in capsys.readouterr().out

    for change in ("--region=us-west-2", "--bucket=others", f"--image={IMAGE}:2", "--zone=us-east-1b"):
        assert "which cannot change. Run `infra/cluster.py down" in launcher.refusal("up", *AWS, change)
    assert cluster.saved_settings("pnpscale")["region"] == "us-east-1"
    assert len(launcher.ray_calls()) == 2


def test_the_check_names_every_problem_and_up_then_creates_nothing(aws, launcher, quotas):
    quotas["L-3819A6DF"] = 0
    said = launcher.refusal("up", *AWS, "--bucket=scnas", f"--image={IMAGE}:2")
    assert 'All G and VT Spot Instance Requests" (L-3819A6DF, in vCPUs) is 0, and each node takes 48' in said
    assert "The bucket scnas does not exist" in said
    assert f"There is no image {IMAGE}:2" in said
    assert "does not offer g6.13xlarge" in launcher.refusal("check", *AWS, "--machine=g6.13xlarge")
    assert "not an x86 machine with GPUs" in launcher.refusal("check", *AWS, "--machine=m6i.large")
    assert not aws.client("cloudformation").describe_stacks()["Stacks"]
    assert not cluster.saved_in("pnpscale").exists()


def test_the_check_names_missing_credentials(aws, launcher, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "")
    assert "Unable to locate credentials" in launcher.refusal("check", *AWS)


def test_the_check_warns_of_a_small_quota_and_of_a_bucket_that_keeps_checkpoints(
    aws, launcher, quotas, capsys
):
    s3, quotas["L-3819A6DF"] = aws.client("s3"), 100
    s3.put_bucket_versioning(Bucket="scans", VersioningConfiguration={"Status": "Enabled"})
    launcher.run("check", *AWS)
    out = capsys.readouterr().out
    assert "only 2 of 8 can start. Ask for 384" in out
    assert "scans is versioned" in out
    for prefix, is_kept in (("logs/", True), ("runs/", False)):
        rule = {
            "Status": "Enabled",
            "Filter": {"Prefix": prefix},
            "NoncurrentVersionExpiration": {"NoncurrentDays": 1},
        }
        s3.put_bucket_lifecycle_configuration(Bucket="scans", LifecycleConfiguration={"Rules": [rule]})
        launcher.run("check", *AWS)
        assert ("is versioned" in capsys.readouterr().out) == is_kept


def test_a_foreign_stack_of_the_same_name_is_left_alone(aws, launcher):
    launcher.run("up", *AWS)
    stacks, template = aws.client("cloudformation"), {"Resources": {"Theirs": {"Type": "AWS::S3::Bucket"}}}
    stacks.delete_stack(StackName="pnpscale")
    stacks.create_stack(StackName="pnpscale", TemplateBody=json.dumps(template))
    for command in (["up", *AWS], ["down"]):
        assert "not pnpscale's" in launcher.refusal(*command)
    assert len(aws.client("s3").list_buckets()["Buckets"]) == 2


def test_the_stack_is_valid_and_allows_one_bucket():
    path = ROOT / "infra/aws/stack.yaml"
    subprocess.run([Path(sys.executable).with_name("cfn-lint"), path], check=True)
    resources = yaml.safe_load(path.read_text())["Resources"]
    assert "s3:" not in json.dumps([resources["HeadRole"], resources["WorkerRole"]])
    statements = resources["NodePolicy"]["Properties"]["PolicyDocument"]["Statement"]
    on_s3 = [statement["Resource"]["Fn::Sub"] for statement in statements if "s3:" in statement["Action"][0]]
    assert [resource.partition(":::")[2] for resource in on_s3] == ["${Bucket}", "${Bucket}/*"]
