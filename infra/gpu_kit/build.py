"""Gathers all that a machine with Python 3.12, torch 2.11 and no network needs to try the GPU path.

usage: python infra/gpu_kit/build.py PNEUMONIA_ZIP OUT
"""

import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT, LIMIT = Path(__file__).parents[2], 50 * 2**20
CODE = ("pnpscale", "configs", "tests", "benchmarks", "pyproject.toml")
# Without what they depend on, which would bring torch. Ray is too large, and the kit trains without it.
LIBRARIES = """annotated-types antlr4-python3-runtime braceexpand cloudpickle deepspeed einops hjson
hydra-core iniconfig joblib markdown-it-py mdurl msgpack narwhals numpy omegaconf packaging pathlib-abc pillow
pluggy psutil py-cpuinfo pydantic pydantic-core pygments pytest pytest-timeout pyyaml rich safetensors
scikit-learn scipy threadpoolctl timm tokenizers tqdm typing-extensions typing-inspection universal-pathlib
webdataset zlib-ng"""
XZ = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9}]  # the first is for machine code
UNUSED = """*/**/tests */**/*.pyi bin deepspeed/ops/csrc scipy/io sklearn/datasets sklearn/ensemble PIL/_avif*
pillow.libs/libavif* torchvision.libs/lib[!c]* torchvision/image.so timm/data/_info"""


def install(folder: Path, *requirements: str) -> None:
    machine = "--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"
    command = sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"
    subprocess.run([*command, *machine, *requirements], check=True)
    for path in [path for pattern in UNUSED.split() for path in folder.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


def compress(folder: Path, out: Path) -> None:
    with (
        lzma.open(out / f"{folder.name}.tar.xz", "w", filters=XZ) as file,
        tarfile.open(None, "w", file) as archive,
    ):
        archive.add(folder, folder.name)


def main(xrays: Path, out: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as threads:
        scratch = Path(temporary)
        pack = f"source={xrays}", f"out={scratch}/xrays", "positive=PNEUMONIA", "size=32"
        subprocess.run([sys.executable, "-m", "pnpscale.pack", *pack], check=True)
        (scratch / "xrays/audit.html").unlink()
        install(scratch / "libraries", f"--constraint={ROOT}/constraints.txt", *LIBRARIES.split())
        install(scratch / "vision", "torchvision==0.26.0")  # for the usual recipe, and built for torch 2.11
        names = subprocess.check_output(
            ["git", "ls-files", "-coz", "--exclude-standard", *CODE], cwd=ROOT, text=True
        )
        for name in names.split("\0"):
            if (ROOT / name).is_file():
                (scratch / "code" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, scratch / "code" / name)
        out.mkdir(exist_ok=True)
        list(threads.map(lambda folder: compress(folder, out), list(scratch.iterdir())))
    shutil.copy(Path(__file__).with_name("run.py"), out)
    size = sum(path.stat().st_size for path in out.iterdir())
    print(f"{out} has {size / 2**20:.1f} MiB. On the other machine, run: python3 {out.name}/run.py")
    if size > LIMIT:
        sys.exit(f"error: that is more than {LIMIT // 2**20} MiB.")


if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_file():
        sys.exit("error: give SOURCES=FOLDER, where the folder holds pneumonia.zip; see docs/data.md.")
    main(*map(Path, sys.argv[1:]))
