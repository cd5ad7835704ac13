"""What launch/submit.py sends, and what it refuses."""

import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from launch.parcel import CHECKOUT, LIMIT, gather

FILES = (
    "scans/a.png",
    "scans/.env",
    "labels.csv",
    "more.csv",
    "private.png",
    "mine/preset/big.yaml",
    "mine/x.png",
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)


def inputs(*arguments):
    return {str(place) for place, file in gather(list(arguments)).items() if not file.is_absolute()}


def test_the_code_is_all_that_a_command_needs_and_nothing_else():
    listed = subprocess.run(["git", "ls-files", "pnpscale", "configs"], cwd=CHECKOUT, capture_output=True)
    tracked = {Path(name) for name in listed.stdout.decode().splitlines() if (CHECKOUT / name).exists()}
    parcel = gather(["run.dir=scans", "out=scans", "data.path=only/in/the/bucket", "source=s3://b/scans"])
    assert tracked <= parcel.keys()
    assert {place.parts[0] for place in parcel} == {"pnpscale", "configs"}


def test_named_inputs_go_along_and_are_announced(capsys):
    Path("scans/loop").symlink_to(".")
    assert inputs("source='scans'", "labels=[labels.csv, more.csv]") == {
        "scans/a.png",
        "labels.csv",
        "more.csv",
    }
    assert "Sending source=scans: 1 file, 0.0 MiB." in capsys.readouterr().out
    assert inputs("--multirun", "+source=labels.csv,more.csv") == {"labels.csv", "more.csv"}
    assert inputs("--config-dir", "mine", "preset=big") == {"mine/preset/big.yaml"}


def test_a_config_file_names_inputs_unless_the_command_line_replaces_them():
    Path("run.yaml").write_text("data: {path: scans}\ninit: private.png\n")
    assert inputs("config=run.yaml", "init=null") == {"run.yaml", "scans/a.png"}


def test_an_absolute_path_stays_and_one_outside_the_folder_is_refused(tmp_path, capsys, monkeypatch):
    assert inputs(f"source={tmp_path}/scans") == set()
    assert "Not sending source=" in capsys.readouterr().out
    monkeypatch.chdir("mine")
    with pytest.raises(SystemExit, match=r"source=\.\./scans is outside this folder"):
        gather(["source=../scans"])


def test_too_large_an_input_is_named():
    os.truncate("scans/a.png", LIMIT)
    with pytest.raises(SystemExit, match=r"with data\.path=scans the job is larger than the 100 MiB"):
        gather(["data.path=scans"])


@pytest.mark.slow
def test_rays_client_uploads_exactly_that_and_a_refusal_does_not_blame_the_tunnel(tmp_path):
    uploaded = set()

    class JobServer(BaseHTTPRequestHandler):
        def answer(self, status, content):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.command == "PUT":
                uploaded.update(zipfile.ZipFile(io.BytesIO(body)).namelist())
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.answer(200 if self.path == "/api/version" else 404, {"ray_version": "2.61.0"})

        def do_PUT(self):
            self.answer(200, {})

        def do_POST(self):
            self.answer(500, "no jobs today")

    Path("scans/venv").mkdir()
    Path("scans/venv/b.png").write_text("b")
    with HTTPServer(("127.0.0.1", 0), JobServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = (
            sys.executable,
            CHECKOUT / "launch/submit.py",
            f"--address=http://127.0.0.1:{server.server_port}",
        )
        environment = os.environ | {
            "HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
            "RAY_AUTH_TOKEN": "0" * 64,
        }
        done = subprocess.run(
            [*script, "pack", "source=scans"], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert "no jobs today" in done.stderr
    assert "tunnel" not in done.stderr
    assert uploaded == {*map(str, gather(["source=scans"])), "sitecustomize/__init__.py"}
