"""A real S3 server (moto) on loopback, with faults on demand."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest


@dataclass
class S3:
    """Faults and counts apply to downloads of files whose names end in `suffix`."""

    url: str  # an empty bucket
    environment: dict[str, str] = field(default_factory=dict)  # already set for this process and its children
    suffix: str = ".tar"
    refusals: int = 0  # answer the next so many with 503
    drops: int = 0  # close the connection part of the way through the next so many
    dropped_after: float = 0.5  # the share of the body that arrives
    ranges: list[str] = field(default_factory=list)  # the Range header of each
    bytes_sent: int = 0
    before_download: Callable[[], object] = lambda: None


@contextmanager
def s3_server() -> Iterator[S3]:
    from moto.server import create_backend_app
    from s3fs import S3FileSystem
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3(f"s3://test-{uuid.uuid4().hex[:8]}")
    server = make_server("127.0.0.1", 0, _with_faults(create_backend_app("s3"), s3), threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    s3.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        S3FileSystem.clear_instance_cache()  # a cached client would keep an earlier server's port
        thread.start()
        try:
            S3FileSystem().mkdir(s3.url)
            yield s3
        finally:
            S3FileSystem.clear_instance_cache()
            server.shutdown()
            thread.join()


def _with_faults(app, s3: S3):
    from werkzeug import Request, Response

    lock = threading.Lock()

    def cut(body: bytes) -> Iterator[bytes]:
        yield body
        time.sleep(0.1)  # lets the client take it: aiohttp discards what it has buffered when the line drops

    @Request.application
    def serve(request):
        if request.method != "GET" or not request.path.endswith(s3.suffix):
            return app
        s3.before_download()
        with lock:
            s3.ranges.append(request.headers.get("Range", ""))
            if s3.refusals:
                s3.refusals -= 1
                return Response("<Error><Code>ServiceUnavailable</Code></Error>", 503)
            answer = Response.from_app(app, request.environ, buffered=True)
            body = answer.get_data()
            if s3.drops:
                s3.drops -= 1
                body = body[: int(len(body) * s3.dropped_after)]
                answer = Response(cut(body), answer.status, answer.headers)
            s3.bytes_sent += len(body)
            return answer

    return serve
