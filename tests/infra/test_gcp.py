"""check, up and down against a stand-in for gcloud. That tests their logic, and not what GCP accepts."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from infra.gcp import resources
from infra.gcp.resources import ACCOUNTS, NETWORKS, RAY_ACCOUNT, RULES, SUBNETS
from tests.infra.launcher import Launcher, registry_server


class Project:
    def __init__(self):
        self.calls, self.bindings, self.nodes = [], set(), {}
        self.made = {kind: {} for kind in (NETWORKS, SUBNETS, RULES, ACCOUNTS)}  # the flags of each
        self.answers = {
            "auth print-access-token": {"token": "owner"},
            "auth application-default print-access-token": {"token": "owner"},
            "services list": [
                {"config": {"name": f"{name}.googleapis.com"}}
                for name in ("cloudresourcemanager", "compute", "iam")
            ],
            "compute machine-types describe": {
                "accelerators": [{"guestAcceleratorType": "nvidia-l4", "guestAcceleratorCount": 4}]
            },
            "compute regions describe": {"quotas": [{"metric": "PREEMPTIBLE_NVIDIA_L4_GPUS", "limit": 32}]},
            "compute project-info describe": {"quotas": [{"metric": "GPUS_ALL_REGIONS", "limit": -1}]},
            "storage buckets describe": {"location": "EUROPE-WEST4"},
        }

    def add_node(self, name, cluster, subnet):
        interface = {"subnetwork": f"https://compute/projects/lab/regions/europe-west4/subnetworks/{subnet}"}
        self.nodes[name] = {
            "name": name,
            "labels": {"ray-cluster-name": cluster},
            "networkInterfaces": [interface],
        }

    def run(self, line, **_):
        self.calls.append(line)
        words = " ".join(word for word in line[1:] if not word.startswith("--"))
        flags = dict(word[2:].partition("=")[::2] for word in line if word.startswith("--"))
        answer = self._answer(words, flags)
        failed = isinstance(answer, Exception)
        return SimpleNamespace(
            returncode=failed, stderr=str(answer), stdout="" if failed else json.dumps(answer)
        )

    def _answer(self, words, flags):
        for command, answer in self.answers.items():
            if words.startswith(command):
                return answer
        if words == "compute instances list":
            return list(self.nodes.values())
        if words.startswith("compute instances delete"):
            return [self.nodes.pop(name) for name in words.split()[3:]]
        if words.endswith(" list"):
            made = self.made[words.removesuffix(" list")]
            return [each | {"name": name, "region": f"/{each.get('region')}"} for name, each in made.items()]
        kind, verb, name = words.rsplit(" ", 2)
        if verb == "create":
            assert name not in self.made[kind]
            self.made[kind][name] = flags
        elif verb == "update":
            self.made[kind][name] |= flags
        elif verb == "delete":
            users = [
                each for made in self.made.values() for each in made.values() if each.get("network") == name
            ]
            assert not (kind == NETWORKS and users)
            del self.made[kind][name.partition("@")[0]]
        elif kind != ACCOUNTS:  # whose policy goes with it
            change = {"add-iam-policy-binding": set.add, "remove-iam-policy-binding": set.discard}[verb]
            change(self.bindings, (name, flags["member"], flags["role"]))
        return None


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr(resources, "subprocess", project := Project())
    monkeypatch.setattr(resources, "ACCOUNT_SECONDS", 0)
    return project


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    return Launcher(tmp_path, monkeypatch)


@pytest.fixture
def gcp(project, monkeypatch):
    with registry_server(monkeypatch) as host:
        yield "gcp", "--project=lab", "--zone=europe-west4-a", f"--image={host}/public:1"


def nodes(config):
    return [config["available_node_types"][kind]["node_config"] for kind in ("head", "gpu")]


def test_up_can_be_repeated_and_down_leaves_nothing(gcp, project, launcher):
    launcher.run("up", *gcp)
    head, gpu = nodes(config := launcher.config())
    assert config["available_node_types"]["gpu"]["resources"]["GPU"] == 4
    assert "--env PNPSCALE_STORAGE=gs://scans" in config["docker"]["run_options"]
    assert (gpu["scheduling"]["provisioningModel"], "scheduling" in head) == ("SPOT", False)
    key = Path(f"{config['auth']['ssh_private_key']}.pub").read_text().strip()
    for node, role in ((head, "head"), (gpu, "worker")):
        assert node["serviceAccounts"][0]["email"] == f"pnpscale-{role}@lab.iam.gserviceaccount.com"
        assert node["networkInterfaces"][0]["subnetwork"].endswith("/europe-west4/subnetworks/pnpscale")
        assert node["disks"][0]["initializeParams"]["diskType"].endswith("west4-a/diskTypes/pd-balanced")
        assert {"key": "ssh-keys", "value": f"ubuntu:{key}"} in node["metadata"]["items"]

    launcher.run("up", *gcp, "--ssh-from=203.0.113.9")
    assert launcher.config() == config
    assert project.made[RULES]["pnpscale-ssh"]["source-ranges"] == "203.0.113.9/32"

    project.add_node("head", "pnpscale", "pnpscale")
    ray = f"serviceAccount:{RAY_ACCOUNT}@lab.iam.gserviceaccount.com"
    project.bindings |= {("lab", ray, f"roles/{role}") for role in resources.RAY_ROLES}  # as `ray up` does
    launcher.run("down")
    assert not any([project.nodes, project.bindings, *project.made.values()])


def test_a_machine_with_rdma_gets_a_card_for_each_gpu(gcp, project, launcher):
    launcher.run("up", *gcp, "--machine=a3-ultragpu-8g")
    head, gpu = nodes(config := launcher.config())
    assert [each["nicType"] for each in gpu["networkInterfaces"]] == ["GVNIC"] * 2 + ["MRDMA"] * 8
    subnets = [
        project.made[SUBNETS][each["subnetwork"].rpartition("/")[2]] for each in gpu["networkInterfaces"]
    ]
    assert len({subnet["range"] for subnet in subnets}) == 10
    assert project.made[NETWORKS][subnets[-1]["network"]]["network-profile"] == "europe-west4-a-vpc-roce"
    disks = [node["disks"][0]["initializeParams"]["diskType"].rpartition("/")[2] for node in (head, gpu)]
    assert disks == ["pd-balanced", "hyperdisk-balanced"]
    assert config["docker"]["worker_run_options"] == ["--device /dev/infiniband"]
    launcher.run("down")
    assert not any(project.made.values())


def test_what_others_made_is_neither_adopted_nor_deleted(gcp, project, launcher):
    project.made[NETWORKS]["pnpscale"] = project.made[ACCOUNTS][RAY_ACCOUNT] = {}
    assert "has pnpscale (compute networks), not created from" in launcher.refusal("up", *gcp)
    del project.made[NETWORKS]["pnpscale"]
    launcher.run("up", *gcp)
    project.made[NETWORKS]["pnpscale"] = {}
    assert "is not pnpscale's" in launcher.refusal("up", *gcp)
    project.add_node("theirs", "pnpscale", "default")
    launcher.run("down")
    assert [name for made in (project.nodes, *project.made.values()) for name in made] == [
        "theirs",
        "pnpscale",
        RAY_ACCOUNT,
    ]


def test_the_check_names_quota_bucket_registry_services_and_login(gcp, project, launcher, capsys):
    project.answers["compute regions describe"]["quotas"][0]["limit"] = 0
    project.answers["storage buckets describe"] |= {
        "versioning": {"enabled": True},
        "softDeletePolicy": {"retentionDurationSeconds": "604800"},
    }
    said = launcher.refusal("up", *gcp, gcp[-1].replace("public", "private"))
    assert "PREEMPTIBLE_NVIDIA_L4_GPUS is 0, and each node takes 4. Ask for 32" in said
    assert "Push it to Artifact Registry" in said
    out = capsys.readouterr().out
    assert "scans is versioned" in out
    assert "soft delete for 7 days" in out

    project.answers["services list"].pop()
    assert "gcloud services enable iam.googleapis.com" in launcher.refusal("up", *gcp)
    project.answers["auth application-default print-access-token"] = Exception("no credentials")
    assert "gcloud auth login --update-adc" in launcher.refusal("up", *gcp)
    assert not any(project.made.values())
