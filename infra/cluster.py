#!/usr/bin/env python3
"""Create, reach or remove a Ray cluster with spot GPU workers on AWS or GCP."""

import argparse
import importlib
import ipaddress
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from string import Template
from types import ModuleType
from typing import Any

import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from infra import registry
from infra.common import Findings, Refused, Settings

INFRA = Path(__file__).resolve().parent
GCP_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2404-nvidia-580"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
CHANGEABLE = ("max_nodes", "ssh_from")  # on a running cluster


def check(settings: Settings) -> Findings:
    """Raises if `up` should not start."""
    saved = saved_settings(settings["name"])
    if saved:
        _refuse_changes(saved, settings)
    found = cloud(settings, "check").check(settings, is_new=not saved)
    if saved and found.facts.get("pinned_image") not in (None, saved["facts"].get("pinned_image")):
        found.warnings.append(
            f"The cluster keeps its image. For the present {saved['image']}, run down first."
        )
    found.problems += [
        f"{program} was not found, and Ray needs it to set up the head."
        for program in ("ssh", "ssh-keygen", "rsync")
        if not shutil.which(program)
    ]
    _warn(found)
    if found.problems:
        raise Refused("\nerror: ".join(found.problems))
    return found


def _refuse_changes(saved: Settings, settings: Settings) -> None:
    """Ray would replace the head, leave it behind in another region, or keep its old container."""
    advice = f"Run `infra/cluster.py down --name {saved['name']}` first, or choose another --name."
    if "facts" not in saved:
        raise Refused(f"{saved['name']} was created by an earlier release. {advice}")
    for key, value in settings.items():
        if key not in CHANGEABLE and value != saved.get(key):
            flag = key if key == "cloud" else f"--{key.replace('_', '-')}"
            was = f"with {flag} {saved[key]}" if saved.get(key) else f"without {flag}"
            raise Refused(f"{saved['name']} was created {was}, which cannot change. {advice}")


def _warn(found: Findings) -> None:
    for warning in found.warnings:
        print(f"warning: {warning}", flush=True)


def up(settings: Settings) -> None:
    found, folder = check(settings), saved_in(settings["name"])
    # What was looked up stays as it was, since Ray replaces a head whose machine image has changed.
    settings = {"facts": found.facts} | saved_settings(settings["name"]) | settings
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "settings.json").write_text(json.dumps(settings))  # first, so that down can undo half an up
    values = settings | settings["facts"] | ssh_key(folder)
    values |= cloud(settings, "resources").create(values)
    file, started = folder / "ray.yaml", folder / "started"
    # A newer checkout's templates, too, would make Ray replace the head.
    config = yaml.safe_load(file.read_text()) if started.exists() else ray_config(values)
    config["max_workers"] = config["available_node_types"]["gpu"]["max_workers"] = settings["max_nodes"]
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    keep_jobs = ["--no-restart"] if started.exists() else []
    subprocess.run([*RAY, "up", "--yes", "--no-config-cache", *keep_jobs, file], check=True)
    started.touch()
    _warn(found)  # again, below Ray's long output
    print(
        f"Next: infra/cluster.py tunnel --name {settings['name']}, and in another terminal launch/submit.py"
    )


def down(name: str) -> None:
    settings = saved_settings(name)
    cloud(settings, "resources").delete(settings)
    shutil.rmtree(saved_in(name))


def cloud(settings: Settings, part: str) -> ModuleType:
    """Imported late, so that one cloud does not need the other's packages."""
    return importlib.import_module(f"infra.{settings['cloud']}.{part}")


def saved_in(name: str) -> Path:
    return Path.home() / ".config" / "pnpscale" / name


def saved_settings(name: str) -> Settings:
    file = saved_in(name) / "settings.json"
    return json.loads(file.read_text()) if file.exists() else {}


def ssh_key(folder: Path) -> Settings:
    """Ray's own would outlast the cluster, and on GCP open every machine of the project."""
    if not (key := folder / "key").exists():
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "pnpscale", "-f", key], check=True
        )
    return {"private_key": str(key), "public_key": key.with_suffix(".pub").read_text().strip()}


def ray_config(settings: Settings) -> dict[str, Any]:
    scheme = {"aws": "s3", "gcp": "gs"}[settings["cloud"]]
    values = settings | {
        "storage": f"{scheme}://{settings['bucket']}",
        "registry": registry.split(settings["image"])[0],
        "image": settings.get("pinned_image", settings["image"]),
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


def count(text: str) -> int:
    return int(matching(r"\d+", "a number of nodes")(text))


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
    shared.add_argument("--max-nodes", default=2, type=count, help="the most GPU nodes (default: 2)")

    aws = argparse.ArgumentParser(add_help=False, parents=[shared])
    aws.add_argument("--region", required=True, type=word)
    aws.add_argument("--zone", type=word, help="of all nodes (default: the first that offers the machine)")
    aws.add_argument("--machine", default="g6.12xlarge", type=word, help="(default: %(default)s)")
    aws.add_argument("--ami", type=word, help="(default: the latest Deep Learning Base AMI)")
    gcp = argparse.ArgumentParser(add_help=False, parents=[shared])
    gcp.add_argument("--project", required=True, type=word)
    gcp.add_argument("--zone", required=True, type=word)
    gcp.add_argument("--machine", default="g2-standard-48", type=word, help="(default: %(default)s)")
    gcp.add_argument("--disk-image", default=GCP_IMAGE, help="with NVIDIA driver 580 or later")

    top = argparse.ArgumentParser(description=__doc__)
    actions = top.add_subparsers(dest="action", required=True)
    for action, text in {"check": "name what would stop up", "up": "check, then create or update"}.items():
        clouds = actions.add_parser(action, help=text).add_subparsers(dest="cloud", required=True)
        clouds.add_parser("aws", parents=[aws])
        clouds.add_parser("gcp", parents=[gcp])
    actions.add_parser("tunnel", parents=[named], help="bring the job server to 127.0.0.1:8265")
    actions.add_parser("down", parents=[named], help="remove all but the bucket")
    return top


def main() -> None:
    settings = vars(parser().parse_args())
    action, name = settings.pop("action"), settings["name"]
    try:
        if action == "check":
            check(settings)
            print("The check found nothing that stops up.")
        elif action == "up":
            up(settings)
        elif not saved_settings(name):
            raise Refused(f"No cluster named {name} was created from this computer. Check --name.")
        elif action == "down":
            down(name)
        else:
            subprocess.run([*RAY, "dashboard", "--no-config-cache", saved_in(name) / "ray.yaml"], check=True)
    except Refused as error:
        sys.exit(f"error: {error}")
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
