import os
import re
import shlex
import subprocess
import sys

import pytest

from pnpscale.config import deploy
from pnpscale.config.cli import parse
from pnpscale.config.pack import PackConfig
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.config.study import StudyConfig
from pnpscale.config.train import TrainConfig
from tests.manual import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMAS = {"pack": PackConfig, "train": TrainConfig, "pretrain": PretrainConfig, "study": StudyConfig}


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", page.read_text())
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_such_keys(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for name, keys in re.findall(
        r"(?m)^ *(?:python -m pnpscale\.|launch/submit\.py )(\w+) (?!config=)(.*)", page.read_text()
    ):
        parse(name, SCHEMAS.get(name) or getattr(deploy, f"{name.title()}Config"), shlex.split(keys, True))


@pytest.mark.slow
def test_the_page_on_clusters_runs_as_typed():
    """In a network of its own, since it takes Ray's usual ports, and with its own folder for Ray's files."""
    outside = {name: value for name, value in os.environ.items() if name != "PNPSCALE_ISOLATED"}
    if subprocess.run([ROOT / "tests/isolated", "true"], env=outside, check=False).returncode:
        pytest.skip("needs user namespaces")
    typed = f"mkdir -p /tmp/ray; mount -t tmpfs ray /tmp/ray; {sys.executable} -m tests.manual clusters"
    done = subprocess.run(
        [ROOT / "tests/isolated", "sh", "-ec", f"{typed}; cat /proc/*/comm"],
        cwd=ROOT,
        env=outside,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    _, written, processes = done.stdout.rpartition("scans/answers/predictions.csv")
    assert re.search(r"Packed \d+ images into s3://scans/packed", done.stdout)
    assert "answers/.predictions.csv.written" in done.stdout and written
    assert not {"raylet", "gcs_server"} & set(processes.split())
