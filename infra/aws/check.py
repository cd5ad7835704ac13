"""What would keep a cluster on AWS from working. Nothing here changes the account."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from infra import registry
from infra.aws.resources import own_stack, ray_nodes
from infra.common import KEEPS_CHECKPOINTS, Findings, Refused, Settings

AMI = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
HEAD = "m6i.xlarge"
SPOT_QUOTAS = {
    "g": ("L-3819A6DF", "All G and VT Spot Instance Requests"),
    "p": ("L-7212CCBC", "All P Spot Instance Requests"),
}


def check(settings: Settings, is_new: bool) -> Findings:
    found = Findings()
    try:
        aws = boto3.Session(region_name=settings["region"])
        aws.client("sts").get_caller_identity()
    except (BotoCoreError, ClientError) as error:
        raise Refused(f"AWS does not know you: {error}. Check your credentials and --region.") from None
    if is_new:
        _name_is_free(aws, settings["name"], found)
    _machine(aws, settings, found)
    _bucket(aws.client("s3"), settings, found)
    _image(aws, settings["image"], found)
    with _asking("The machine image", found.problems):
        ami = settings["ami"] or aws.client("ssm").get_parameter(Name=AMI)["Parameter"]["Value"]
        found.facts["image_id"] = ami
    return found


@contextmanager
def _asking(what: str, complaints: list[str]) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        complaints.append(f"{what} could not be looked up: {error}")


def _name_is_free(aws: Any, name: str, found: Findings) -> None:
    """`ray up` would replace the head of any cluster of that name."""
    if own_stack(aws.client("cloudformation"), name) or ray_nodes(aws, name):
        found.problems.append(
            f"A cluster named {name} exists, and was not created from this computer. Choose another --name."
        )


def _machine(aws: Any, settings: Settings, found: Findings) -> None:
    ec2, machine = aws.client("ec2"), settings["machine"]
    zones = sorted(_zones(ec2, machine) & _zones(ec2, HEAD))
    if not zones or settings["zone"] not in (None, *zones):
        place, elsewhere = settings["zone"] or settings["region"], ", ".join(zones) or "another --region"
        found.problems.append(
            f"{place} does not offer {machine} and {HEAD}. Check --machine, or try {elsewhere}."
        )
        return
    (kind,) = ec2.describe_instance_types(InstanceTypes=[machine])["InstanceTypes"]
    if "GpuInfo" not in kind or "x86_64" not in kind["ProcessorInfo"]["SupportedArchitectures"]:
        found.problems.append(f"{machine} is not an x86 machine with GPUs. Choose another --machine.")
        return
    found.facts |= {
        "head": HEAD,
        "node_zone": settings["zone"] or zones[0],
        "cards": _cards(kind["NetworkInfo"]),
    }
    if found.facts["cards"] == ["interface"] and settings["max_nodes"] > 1:
        found.warnings.append(f"{machine} has no EFA, so training on several nodes will be slow.")
    if machine[0] in SPOT_QUOTAS:
        code, name = SPOT_QUOTAS[machine[0]]
        with _asking(f'The quota "{name}", which is 0 in a new account,', found.warnings):
            quota = aws.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
            cores = kind["VCpuInfo"]["DefaultVCpus"]
            found.quota(f'"{name}" ({code}, in vCPUs)', quota["Value"], cores, settings["max_nodes"])


def _zones(ec2: Any, machine: str) -> set[str]:
    offers = ec2.get_paginator("describe_instance_type_offerings").paginate(
        LocationType="availability-zone", Filters=[{"Name": "instance-type", "Values": [machine]}]
    )
    # Not Local Zones, whose names are longer.
    return {
        zone
        for zone in offers.search("InstanceTypeOfferings[].Location")
        if zone[:-1] == ec2.meta.region_name
    }


def _cards(network: dict[str, Any]) -> list[str]:
    """The type of interface for each network card. The first needs an IP address, and may have no EFA."""
    adapters = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
    if not adapters:
        return ["interface"]
    if adapters < network["MaximumNetworkCards"]:
        return ["interface", *["efa-only"] * adapters]
    return ["efa", *["efa-only"] * (network["MaximumNetworkCards"] - 1)]


def _bucket(s3: Any, settings: Settings, found: Findings) -> None:
    bucket = settings["bucket"]
    try:
        region = s3.head_bucket(Bucket=bucket).get("BucketRegion", settings["region"])
    except ClientError as error:
        found.problems.append(f"The bucket {bucket} does not exist, or you may not use it: {error}")
        return
    if region != settings["region"]:
        found.warnings.append(f"The bucket {bucket} is in {region}, so every read is billed as a transfer.")
    with _asking("The bucket's versioning", found.warnings):
        if s3.get_bucket_versioning(Bucket=bucket).get("Status") == "Enabled" and not _expires(s3, bucket):
            found.warnings.append(
                f"The bucket {bucket} is versioned, {KEEPS_CHECKPOINTS}. "
                "Add a lifecycle rule with NoncurrentVersionExpiration, for all of it or for runs/."
            )


def _expires(s3: Any, bucket: str) -> bool:
    try:
        rules = s3.get_bucket_lifecycle_configuration(Bucket=bucket)["Rules"]
    except ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchLifecycleConfiguration":
            raise
        return False
    return any(
        rule["Status"] == "Enabled"
        and "NoncurrentVersionExpiration" in rule
        # Each checkpoint has a name of its own, so keeping even one version of each keeps them all.
        and not rule["NoncurrentVersionExpiration"].get("NewerNoncurrentVersions")
        and rule.get("Filter", {}).keys() <= {"Prefix"}
        and "runs/".startswith(rule.get("Filter", rule).get("Prefix", ""))
        for rule in rules
    )


def _image(aws: Any, image: str, found: Findings) -> None:
    host, repository, reference = registry.split(image)
    if not (ecr := re.fullmatch(r"(\d{12})\.dkr\.ecr\.([a-z0-9-]+)\.amazonaws\.com(\.cn)?", host)):
        registry.check(image, found, "ECR")
        return
    with _asking(f"The image {image}", found.problems):
        images = aws.client("ecr", region_name=ecr[2]).batch_get_image(
            registryId=ecr[1],
            repositoryName=repository,
            imageIds=[{"imageDigest" if ":" in reference else "imageTag": reference}],
            acceptedMediaTypes=list(registry.MANIFESTS),
        )["images"]
        if images:
            found.facts["pinned_image"] = registry.pinned(image, images[0]["imageId"]["imageDigest"])
        else:
            found.problems.append(f"There is no image {image}. Push it, or check --image.")
