import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_finds_its_configs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    program = (
        "from pnpscale.config import cli, train;"
        "print(cli.CONFIGS, cli.parse('train', train.TrainConfig, ['sen=fixed']).sen.rule)"
    )
    found = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert found == f"{tmp_path}/pnpscale/configs none\n"
    sources = {path.relative_to(ROOT) for path in (ROOT / "pnpscale").rglob("*.*") if path.suffix != ".pyc"}
    assert {path for path in sources if not (tmp_path / path).exists()} == set()
