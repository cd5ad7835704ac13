"""Creates and removes what a cluster has on GCP, with gcloud.

A project's default network has SSH open to the world, and Ray's default account may use every bucket.
"""

import json
import subprocess
import time
from typing import Any

from infra.common import Refused, Settings

MARK = "Made by pnpscale"  # the description of all that may be changed or deleted here
NODES = "10.128.0.0/20"
RDMA_MACHINES = ("a3-ultragpu-8g", "a4-highgpu-8g")
HYPERDISK_MACHINES = ("a3-ultragpu", "a4-", "g4-")  # which take no persistent disk
ACCOUNT_SECONDS = 60  # until then, other services may not know a new account
NETWORKS, SUBNETS, RULES = "compute networks", "compute networks subnets", "compute firewall-rules"
ACCOUNTS = "iam service-accounts"
# Every `ray up` creates this account, if it is missing, and gives it these roles. No node here uses it.
RAY_ACCOUNT = "ray-autoscaler-sa-v1"
RAY_ROLES = ("storage.objectAdmin", "compute.admin", "iam.serviceAccountUser", "iam.roleViewer")


def gcloud(settings: Settings, command: str, *arguments: str, form: str = "json") -> Any:
    line = [
        "gcloud",
        *command.split(),
        *arguments,
        f"--project={settings['project']}",
        f"--format={form}",
        "--quiet",
    ]
    try:
        done = subprocess.run(line, capture_output=True, text=True)
    except FileNotFoundError:
        raise Refused("gcloud was not found. Install the Google Cloud CLI.") from None
    if done.returncode:
        raise Refused(f"`gcloud {command}` failed: {done.stderr.strip()}")
    return json.loads(done.stdout or "null")


def region(settings: Settings) -> str:
    return settings["zone"].rpartition("-")[0]


def plan(settings: Settings) -> list[tuple[str, str, list[str]]]:
    """The kind, name and flags of each resource, in the order of their creation."""
    name, custom = settings["name"], ["--subnet-mode=custom", "--mtu=8896"]
    parts = [
        (NETWORKS, name, custom),
        (SUBNETS, name, [f"--network={name}", f"--range={NODES}"]),
        (RULES, f"{name}-nodes", [f"--network={name}", "--allow=all", f"--source-ranges={NODES}"]),
        (
            RULES,
            f"{name}-ssh",
            [f"--network={name}", "--allow=tcp:22", f"--source-ranges={settings['ssh_from']}"],
        ),
    ]
    if settings["machine"] in RDMA_MACHINES:  # they have a second ordinary card, and one for each GPU
        second, rdma = f"{name}-second", f"{name}-rdma"
        parts += [
            (NETWORKS, second, custom),
            (SUBNETS, second, [f"--network={second}", "--range=10.129.0.0/20"]),
            (NETWORKS, rdma, [*custom, f"--network-profile={settings['zone']}-vpc-roce"]),
            *(
                (SUBNETS, f"{rdma}-{n}", [f"--network={rdma}", f"--range=10.130.{16 * n}.0/20"])
                for n in range(8)
            ),
        ]
    return [*parts, (ACCOUNTS, f"{name}-head", []), (ACCOUNTS, f"{name}-worker", [])]


def existing(settings: Settings) -> dict[tuple[str, str], bool]:
    """Whether pnpscale made it, for each resource of the project by kind and name."""
    return {
        (kind, item.get("email", item["name"]).partition("@")[0]): item.get("description") == MARK
        for kind in (NETWORKS, SUBNETS, RULES, ACCOUNTS)
        for item in gcloud(settings, f"{kind} list")
        if kind != SUBNETS or item["region"].endswith(f"/{region(settings)}")
    }


def ray_nodes(settings: Settings) -> list[dict[str, Any]]:
    return [
        node
        for node in gcloud(settings, "compute instances list")
        if "ray-cluster-name" in node.get("labels", {})
    ]


def create(settings: Settings) -> Settings:
    """Create what is missing. Returns the values that ray.yaml takes from it."""
    name, there, parts = settings["name"], existing(settings), plan(settings)
    if foreign := [part for kind, part, _ in parts if there.get((kind, part)) is False]:
        raise Refused(f"The project's {', '.join(foreign)} is not pnpscale's. Choose another --name.")
    # With our mark on Ray's account, `down` can tell that it was not there before.
    missing = [part for part in [*parts, (ACCOUNTS, RAY_ACCOUNT, [])] if part[:2] not in there]
    for kind, part, flags in missing:
        print(f"Creating {part} ({kind}).", flush=True)
        gcloud(settings, f"{kind} create", part, *flags, *_place(settings, kind), f"--description={MARK}")
    gcloud(settings, f"{RULES} update", f"{name}-ssh", f"--source-ranges={settings['ssh_from']}")
    if any(kind == ACCOUNTS for kind, *_ in missing):
        time.sleep(ACCOUNT_SECONDS)
    head, worker = f"{name}-head", f"{name}-worker"
    for account in (head, worker):
        for command, *arguments in _bindings(settings, account):
            gcloud(settings, f"{command} add-iam-policy-binding", *arguments)
    may_act = f"--member=serviceAccount:{_email(settings, head)}", "--role=roles/iam.serviceAccountUser"
    gcloud(settings, f"{ACCOUNTS} add-iam-policy-binding", _email(settings, worker), *may_act)

    interfaces: list[dict[str, Any]] = [
        {
            "subnetwork": f"projects/{settings['project']}/regions/{region(settings)}/subnetworks/{part}",
            "nicType": "MRDMA" if part.startswith(f"{name}-rdma-") else "GVNIC",
        }
        for kind, part, _ in parts
        if kind == SUBNETS
    ]
    interfaces[0]["accessConfigs"] = [{"name": "External NAT", "type": "ONE_TO_ONE_NAT"}]
    return {
        "region": region(settings),
        "interfaces": interfaces,
        "devices": ["--device /dev/infiniband"] if settings["machine"] in RDMA_MACHINES else [],
        "disk": "hyperdisk-balanced" if settings["machine"].startswith(HYPERDISK_MACHINES) else "pd-balanced",
    }


def delete(settings: Settings) -> None:
    """Not `ray down`, which needs SSH, takes any node of that name, and creates Ray's account anew."""
    own_subnet = f"/regions/{region(settings)}/subnetworks/{settings['name']}"
    # Again and again, since the head can start nodes until it has gone.
    while ours := [
        node["name"]
        for node in ray_nodes(settings)
        if node["labels"]["ray-cluster-name"] == settings["name"]
        and node["networkInterfaces"][0]["subnetwork"].endswith(own_subnet)
    ]:
        gcloud(settings, "compute instances delete", *ours, f"--zone={settings['zone']}")
    there, parts = existing(settings), plan(settings)
    if there.get((ACCOUNTS, RAY_ACCOUNT)) and not ray_nodes(settings):  # another Ray cluster may run as it
        parts.append((ACCOUNTS, RAY_ACCOUNT, []))
    for kind, part, _ in reversed(parts):
        if there.get((kind, part)):
            print(f"Deleting {part} ({kind}).", flush=True)
            if kind == ACCOUNTS:
                _revoke(settings, part)
            target = _email(settings, part) if kind == ACCOUNTS else part
            gcloud(settings, f"{kind} delete", target, *_place(settings, kind))
        elif (kind, part) in there:
            print(f"Leaving {part} ({kind}), which does not have pnpscale's mark.")


def _revoke(settings: Settings, account: str) -> None:
    for command, *arguments in _bindings(settings, account):
        try:
            gcloud(settings, f"{command} remove-iam-policy-binding", *arguments)
        except Refused as error:
            if "not found" not in str(error):  # as after half an `up`
                print(f"warning: {error}")


def _bindings(settings: Settings, account: str) -> list[list[str]]:
    on_bucket, on_project = ["storage.objectAdmin", "storage.legacyBucketReader"], ["artifactregistry.reader"]
    if account == RAY_ACCOUNT:
        on_bucket, on_project = [], list(RAY_ROLES)
    elif account.endswith("-head"):
        on_project.append("compute.instanceAdmin.v1")
    who = f"--member=serviceAccount:{_email(settings, account)}", "--condition=None"
    return [
        *(
            ["storage buckets", f"gs://{settings['bucket']}", f"--role=roles/{role}", *who]
            for role in on_bucket
        ),
        *(["projects", settings["project"], f"--role=roles/{role}", *who] for role in on_project),
    ]


def _email(settings: Settings, account: str) -> str:
    return f"{account}@{settings['project']}.iam.gserviceaccount.com"


def _place(settings: Settings, kind: str) -> list[str]:
    return [f"--region={region(settings)}"] if kind == SUBNETS else []
