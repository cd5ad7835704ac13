"""Types pages of the manual into a shell that has nothing set, beside an S3 server with an empty bucket.

usage: tests/isolated python -m tests.manual [PAGE ...]
Indented lines and Python snippets are typed. A block fenced as `sh` needs a cloud, a GPU or a download.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.s3 import s3_server

ROOT = Path(__file__).parents[1]
PAGES = "first-steps data tables volumes questions training pretraining deploying evaluating band studies"
BLOCKS = re.compile(r"^```(\w*)\n(.*?)^```$|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.MULTILINE | re.DOTALL)
# These only forbid. No command needs them.
GUARDS = "AWS_EC2_METADATA_DISABLED", "HF_HUB_OFFLINE", "XDG_CACHE_HOME"


def script(page: Path) -> str:
    return "".join(
        re.sub(r"(?m)^ {4}", "", lines) or (f"python - <<'END'\n{code}END\n" if language == "python" else "")
        for language, code, lines in BLOCKS.findall(page.read_text())
    )


def main(pages: list[str]) -> None:
    from s3fs import S3FileSystem

    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit("This starts Ray. Run it under tests/isolated.")
    with s3_server() as s3, tempfile.TemporaryDirectory() as name:
        (home := Path(name) / "home/.aws").mkdir(parents=True)
        (home / "config").write_text(
            f"[default]\nendpoint_url={s3.environment['AWS_ENDPOINT_URL']}\n"
            "aws_access_key_id=testing\naws_secret_access_key=testing\nregion=us-east-1\n"
        )
        S3FileSystem().mkdir("scans")
        for folder in ("docs", "launch"):
            Path(name, folder).symlink_to(ROOT / folder)
        plain = {"HOME": str(home.parent), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        plain |= {guard: os.environ[guard] for guard in GUARDS}
        for text in ["python docs/make_examples.py", *(script(ROOT / f"docs/{page}.md") for page in pages)]:
            subprocess.run(["bash", "-evc", text], cwd=name, env=plain, check=True)
        print(*S3FileSystem().find("scans/answers"))


if __name__ == "__main__":
    main(sys.argv[1:] or [*PAGES.split(), "clusters"])
