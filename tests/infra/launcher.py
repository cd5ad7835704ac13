"""Runs infra/cluster.py with a stand-in for `ray up`, which needs SSH, and for a registry."""

import hashlib
import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from infra import cluster, registry

ROOT = Path(__file__).parents[2]
SHARED = ["--image=registry.example/pnpscale:1", "--bucket=scans", "--ssh-from=203.0.113.7", "--max-nodes=8"]
MANIFEST = b'{"schemaVersion": 2}'
DIGEST = f"sha256:{hashlib.sha256(MANIFEST).hexdigest()}"
# Not every machine that runs the tests has SSH.
PROGRAMS = {
    "ray": 'echo "$@" >>"$0.calls"',
    "ssh": "",
    "rsync": "",
    "ssh-keygen": 'for key; do :; done; echo $$ >"$key"; echo "ssh-ed25519 $$ pnpscale" >"$key.pub"',
}


class Launcher:
    def __init__(self, folder, monkeypatch):
        self._folder, self._patch = folder, monkeypatch
        for name, text in PROGRAMS.items():
            (folder / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / name).chmod(0o755)
        (folder / "home").mkdir()
        monkeypatch.setenv("HOME", str(folder / "home"))
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        monkeypatch.setattr(cluster, "RAY", [folder / "ray"])

    def run(self, action, *arguments):
        given = [arguments[0], *SHARED, *arguments[1:]] if arguments else []
        self._patch.setattr(sys, "argv", ["cluster.py", action, *given])
        cluster.main()

    def refusal(self, *arguments):
        with pytest.raises(SystemExit, match=r"^error: ") as caught:
            self.run(*arguments)
        return str(caught.value)

    def ray_calls(self):
        return (self._folder / "ray.calls").read_text().splitlines()

    def config(self):
        """With Ray's defaults filled in, as `ray up` would use it."""
        from ray.autoscaler._private.util import prepare_config, validate_config

        config = prepare_config(yaml.safe_load(Path(self.ray_calls()[-1].split()[-1]).read_text()))
        validate_config(config)
        assert not any(unwanted in json.dumps(config) for unwanted in ("${", "0.0.0.0", "pip install"))
        assert config["auth_mode"] == "token"
        assert config["idle_timeout_minutes"] <= 10
        assert config["available_node_types"]["gpu"]["min_workers"] == 0
        assert Path(config["auth"]["ssh_private_key"]).is_relative_to(cluster.saved_in("pnpscale"))
        return config


@contextmanager
def registry_server(monkeypatch):
    """Has public:1 and private:1, and like Docker Hub wants a token for both."""

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = {"Bearer owner", "Bearer anyone" if "/public/" in self.path else ""}
            status, body = (200, MANIFEST) if self.path.endswith("/1") else (404, b"")
            if self.path == "/token?service=test":
                status, body = 200, b'{"token": "anyone"}'
            elif self.headers["Authorization"] not in allowed:
                status, body = 401, b""
            self.send_response(status)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{host}/token",service="test"')
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(registry, "SCHEME", "http")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield host
        finally:
            server.shutdown()
