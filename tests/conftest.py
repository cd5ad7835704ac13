import os
import signal

import pytest
import safetensors.torch
import torch

from pnpscale.data.phantoms import pack_phantoms
from pnpscale.system.storage import locate
from tests.harness import Ranks

# A script's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# No test may depend on a download, or on what an earlier one has left.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.devnull)


def pytest_collection_modifyitems(items):
    """The files that start clusters take longest, so they go first and no core idles at the end."""
    items.sort(key=lambda item: item.path.parent.name != "cluster" and item.path.name != "test_manual.py")


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    # Odd counts, so that no split divides evenly into ranks or batches.
    counts = {"train": 301, "val": 45, "calibration": 181, "test": 33}
    return pack_phantoms(locate(tmp_path_factory.mktemp("phantoms")), counts).root


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with Ranks(1, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random network of DINOv2's architecture, and the keys that choose it."""
    import timm  # slow to import

    torch.manual_seed(0)
    network, file = timm.create_model("test_vit"), tmp_path_factory.mktemp("vit") / "vit.safetensors"
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    safetensors.torch.save_file(network.state_dict(), file)
    return ["model.backbone=frozen:test_vit", f"model.backbone_file={file}"]
