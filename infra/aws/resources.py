"""Creates and removes what a cluster has on AWS: one CloudFormation stack, and the nodes in its network."""

from pathlib import Path
from typing import Any

import boto3
from botocore.exceptions import WaiterError

from infra.common import Refused, Settings

MARK = {"Key": "made-by", "Value": "pnpscale"}
LIVE = ["pending", "running", "shutting-down", "stopping", "stopped"]


def create(settings: Settings) -> Settings:
    """Create or update the stack. Returns the values that ray.yaml takes from it."""
    stacks, name = boto3.Session(region_name=settings["region"]).client("cloudformation"), settings["name"]
    parameters = {
        "Bucket": settings["bucket"],
        "SshFrom": settings["ssh_from"],
        "Zone": settings["node_zone"],
        "PublicKey": settings["public_key"],
        "Nat": "yes" if len(settings["cards"]) > 1 else "no",
    }
    stack = {
        "StackName": name,
        "TemplateBody": Path(__file__).with_name("stack.yaml").read_text(),
        "Parameters": [{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        "Capabilities": ["CAPABILITY_IAM"],
    }
    status = own_stack(stacks, name).get("StackStatus")
    if status == "ROLLBACK_COMPLETE":  # a failed creation, which cannot be updated
        _delete_stack(stacks, name)
    if status in (None, "ROLLBACK_COMPLETE"):
        stacks.create_stack(**stack, Tags=[MARK])
        _wait(stacks, name, "create")
    else:
        if status == "CREATE_IN_PROGRESS":  # after a Ctrl-C
            _wait(stacks, name, "create")
        try:
            stacks.update_stack(**stack)
            _wait(stacks, name, "update")
        except stacks.exceptions.ClientError as error:
            if "No updates" not in str(error):
                raise
    outputs = _outputs(own_stack(stacks, name))
    return outputs | {
        "interfaces": _interfaces(settings["cards"], outputs),
        "devices": ["--device /dev/infiniband"] if settings["cards"] != ["interface"] else [],
    }


def _interfaces(cards: list[str], outputs: Settings) -> list[dict[str, Any]]:
    """A node with several can have no public address, so it goes where the NAT gateway serves it."""
    place = {"SubnetId": outputs["Subnet"], "AssociatePublicIpAddress": True}
    return [
        {
            "NetworkCardIndex": index,
            "DeviceIndex": min(index, 1),
            "InterfaceType": kind,
            "Groups": [outputs["SecurityGroup"]],
            "DeleteOnTermination": True,
            **(place if len(cards) == 1 else {"SubnetId": outputs["NatSubnet"]}),
        }
        for index, kind in enumerate(cards)
    ]


def delete(settings: Settings) -> None:
    """Not `ray down`, which needs SSH and takes any node of that name."""
    aws, name = boto3.Session(region_name=settings["region"]), settings["name"]
    stacks = aws.client("cloudformation")
    if not (stack := own_stack(stacks, name)):
        return
    group = _outputs(stack).get("SecurityGroup")
    # Again and again, since the head can start nodes until it has gone.
    while ours := [node for node in ray_nodes(aws, name) if group in security_groups(node)]:
        for node in ours:
            node.terminate()
        for node in ours:
            node.wait_until_terminated(WaiterConfig={"MaxAttempts": 120})  # large ones take their time
    _delete_stack(stacks, name)


def ray_nodes(aws: Any, name: str) -> list[Any]:
    filters = [
        {"Name": "instance-state-name", "Values": LIVE},
        {"Name": "tag:ray-cluster-name", "Values": [name]},
    ]
    return list(aws.resource("ec2").instances.filter(Filters=filters))


def security_groups(node: Any) -> set[str]:
    return {group["GroupId"] for card in node.network_interfaces_attribute or [] for group in card["Groups"]}


def own_stack(stacks: Any, name: str) -> dict[str, Any]:
    """Empty if there is none. Someone else's stack of that name must be neither changed nor deleted."""
    try:
        stack = stacks.describe_stacks(StackName=name)["Stacks"][0]
    except stacks.exceptions.ClientError as error:
        if "does not exist" in str(error):
            return {}
        raise
    if MARK not in stack.get("Tags", []):
        raise Refused(f"The CloudFormation stack {name} is not pnpscale's. Choose another --name.")
    return stack


def _outputs(stack: dict[str, Any]) -> Settings:
    return {output["OutputKey"]: output["OutputValue"] for output in stack.get("Outputs", [])}


def _delete_stack(stacks: Any, name: str) -> None:
    stacks.delete_stack(StackName=name)
    _wait(stacks, name, "delete")


def _wait(stacks: Any, name: str, action: str) -> None:
    print(f"Waiting for CloudFormation to {action} the stack {name}.", flush=True)
    try:
        stacks.get_waiter(f"stack_{action}_complete").wait(StackName=name)
    except WaiterError as error:
        reasons = [
            f"{event['LogicalResourceId']}: {event.get('ResourceStatusReason')}"
            for event in stacks.describe_stack_events(StackName=name)["StackEvents"]
            if event["ResourceStatus"] == f"{action.upper()}_FAILED"
        ]
        raise Refused(
            "\n".join([f"CloudFormation could not {action} {name}.", *(reasons or [str(error)])])
        ) from None
