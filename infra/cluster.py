#!/usr/bin/env python3
"""Create, reach or remove a Ray cluster with spot GPU workers on AWS or GCP."""

import argparse
import ipaddress
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import Any

import yaml

INFRA = Path(__file__).parent
AWS_IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
GCP_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]

Settings = dict[str, Any]


def up(settings: Settings) -> None:
    folder = saved_in(settings["name"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "settings.json").write_text(json.dumps(settings))  # first, so that down can undo half an up
    if settings["cloud"] == "aws":
        settings = settings | create_stack(settings)
    else:
        gcp_project("create", settings)
    (folder / "ray.yaml").write_text(yaml.safe_dump(ray_config(settings), sort_keys=False))
    subprocess.run([*RAY, "up", "--yes", "--no-config-cache", folder / "ray.yaml"], check=True)
    print(
        f"Next: infra/cluster.py tunnel --name {settings['name']}, and in another terminal launch/submit.py"
    )


def down(name: str) -> None:
    folder = saved_in(name)
    settings = json.loads((folder / "settings.json").read_text())
    if (folder / "ray.yaml").exists():
        subprocess.run([*RAY, "down", "--yes", folder / "ray.yaml"], check=True)
    if settings["cloud"] == "aws":
        delete_stack(settings)
    else:
        gcp_project("delete", settings)
    for file in ("ray.yaml", "settings.json"):
        (folder / file).unlink(missing_ok=True)


def saved_in(name: str) -> Path:
    return Path.home() / ".config" / "pnpscale" / name


def ray_config(settings: Settings) -> dict[str, Any]:
    scheme = {"aws": "s3", "gcp": "gs"}[settings["cloud"]]
    values = settings | {
        "storage": f"{scheme}://{settings['bucket']}",
        "registry": settings["image"].partition("/")[0],
        "region": region(settings),
    }

    def filled(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: filled(value) for key, value in part.items()}
        if isinstance(part, list):
            return [filled(value) for value in part]
        if not isinstance(part, str):
            return part
        whole = re.fullmatch(r"\$\{(\w+)\}", part)  # keeps a number a number
        return values[whole[1]] if whole else Template(part).safe_substitute(values)

    shared, own = (
        yaml.safe_load((INFRA / part / "ray.yaml").read_text()) for part in ("", settings["cloud"])
    )
    return filled(shared | own)


def region(settings: Settings) -> str:
    return settings.get("region") or settings["zone"].rpartition("-")[0]


def create_stack(settings: Settings) -> Settings:
    """Create or update the firewall and roles. Returns their names, and the machine image's."""
    import boto3

    aws = boto3.Session(region_name=settings["region"])
    ami = settings["ami"] or aws.client("ssm").get_parameter(Name=AWS_IMAGE)["Parameter"]["Value"]
    stacks, name = aws.client("cloudformation"), settings["name"]
    parameters = {"Bucket": settings["bucket"], "SshFrom": settings["ssh_from"]}
    stack = {
        "StackName": name,
        "TemplateBody": (INFRA / "aws" / "stack.yaml").read_text(),
        "Parameters": [{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        "Capabilities": ["CAPABILITY_IAM"],
    }
    try:
        stacks.create_stack(**stack, Tags=[{"Key": "made-by", "Value": "pnpscale"}])
        stacks.get_waiter("stack_create_complete").wait(StackName=name)
    except stacks.exceptions.AlreadyExistsException:
        own_stack(stacks, name)
        try:
            stacks.update_stack(**stack)
            stacks.get_waiter("stack_update_complete").wait(StackName=name)
        except stacks.exceptions.ClientError as error:
            if "No updates" not in str(error):
                raise
    outputs = own_stack(stacks, name)["Outputs"]
    return {"ami": ami} | {output["OutputKey"]: output["OutputValue"] for output in outputs}


def delete_stack(settings: Settings) -> None:
    import boto3

    aws, name = boto3.Session(region_name=settings["region"]), settings["name"]
    stacks = aws.client("cloudformation")
    if not own_stack(stacks, name):
        return
    # The security group cannot go while a node that is shutting down still has it.
    for node in aws.resource("ec2").instances.filter(
        Filters=[{"Name": "tag:ray-cluster-name", "Values": [name]}]
    ):
        node.wait_until_terminated()
    stacks.delete_stack(StackName=name)
    stacks.get_waiter("stack_delete_complete").wait(StackName=name)


def own_stack(stacks: Any, name: str) -> dict[str, Any]:
    """Empty if there is none. Someone else's stack of that name must be neither changed nor deleted."""
    try:
        stack = stacks.describe_stacks(StackName=name)["Stacks"][0]
    except stacks.exceptions.ClientError as error:
        if "does not exist" in str(error):
            return {}
        raise
    if {"Key": "made-by", "Value": "pnpscale"} not in stack.get("Tags", []):
        sys.exit(f"error: the CloudFormation stack {name} is not pnpscale's. Choose another --name.")
    return stack


def gcp_project(action: str, settings: Settings) -> None:
    values = settings["name"], settings["project"], region(settings), settings["bucket"], settings["ssh_from"]
    subprocess.run([INFRA / "gcp" / "project.sh", action, *values], check=True)


def matching(pattern: str, what: str) -> Callable[[str], str]:
    """These values end up in shell commands on the nodes."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"'{text}' is not {what}")
        return text

    return check


def ssh_source(text: str) -> str:
    network = ipaddress.IPv4Network(text, strict=False)
    if network.prefixlen < 16:
        raise argparse.ArgumentTypeError(f"{text} would open SSH too widely; give a /16 or less")
    return str(network)


def parser() -> argparse.ArgumentParser:
    word = matching(r"[a-z0-9][a-z0-9.-]*", "a plain lower-case name")
    named = argparse.ArgumentParser(add_help=False)
    name = matching(r"[a-z][a-z0-9-]{0,18}", "up to 19 lower-case letters, digits and dashes")
    named.add_argument("--name", default="pnpscale", type=name, help="of the cluster (default: pnpscale)")
    shared = argparse.ArgumentParser(add_help=False, parents=[named])
    image = matching(r"\w[\w./:@-]*", "an image's name")
    shared.add_argument("--image", required=True, type=image, help="built from infra/Dockerfile")
    shared.add_argument("--bucket", required=True, type=word, help="the only one that nodes may use")
    shared.add_argument("--ssh-from", required=True, type=ssh_source, help="your IP address or network")
    shared.add_argument("--max-nodes", default=2, type=int, help="the most GPU nodes (default: 2)")

    top = argparse.ArgumentParser(description=__doc__)
    actions = top.add_subparsers(dest="action", required=True)
    clouds = actions.add_parser("up", help="create or update").add_subparsers(dest="cloud", required=True)
    aws = clouds.add_parser("aws", parents=[shared])
    aws.add_argument("--region", required=True, type=word)
    aws.add_argument("--machine", default="g6.12xlarge", type=word, help="(default: %(default)s)")
    aws.add_argument("--ami", type=word, help="(default: the latest Deep Learning Base AMI)")
    gcp = clouds.add_parser("gcp", parents=[shared])
    gcp.add_argument("--project", required=True, type=word)
    gcp.add_argument("--zone", required=True, type=word)
    gcp.add_argument("--machine", default="g2-standard-48", type=word, help="(default: %(default)s)")
    gcp.add_argument("--gpus", default=4, type=int, help="how many that machine has (default: 4)")
    gcp.add_argument("--disk-image", default=GCP_IMAGE, help="with NVIDIA driver 580 or later")
    actions.add_parser("tunnel", parents=[named], help="bring the job server to 127.0.0.1:8265")
    actions.add_parser("down", parents=[named], help="remove all but the bucket")
    return top


def main() -> None:
    settings = vars(parser().parse_args())
    action, name = settings.pop("action"), settings["name"]
    if action != "up" and not (saved_in(name) / "settings.json").exists():
        sys.exit(f"error: no cluster named {name} was created from this account. Check --name.")
    try:
        if action == "up":
            up(settings)
        elif action == "down":
            down(name)
        else:
            subprocess.run([*RAY, "dashboard", saved_in(name) / "ray.yaml"], check=True)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Run `pip install -r infra/requirements.txt`.")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not type(error).__module__.startswith("botocore"):
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
