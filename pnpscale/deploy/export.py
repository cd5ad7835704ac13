"""The `export` command: a bundle as one ONNX graph, from inputs to decisions."""

import contextlib
import dataclasses
import io
import json
import logging
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from pnpscale.config.deploy import ExportConfig
from pnpscale.data.batches import Batch
from pnpscale.data.dataset import Preprocessing
from pnpscale.deploy.bundle import Bundle, load_bundle
from pnpscale.inputs.combined import Inputs
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate

OUTPUTS = ("probability", "decision", "unfamiliar")
TOLERANCE = 1e-4
MOST_PARAMETERS = 500_000_000  # one protobuf file holds 2 GB


class Deployed(nn.Module):
    """What `Predictor.encode` gives, to probabilities and decisions: 0 not-P, 1 undecided, 2 P."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.model, self._bundle = bundle.model, bundle
        self.frozen = nn.ModuleList(each.module for each in bundle.inputs if each.module)

    def forward(self, inputs: Batch) -> tuple[Tensor, Tensor, Tensor]:
        bundle = self._bundle
        logits, _, traits, _ = bundle.scorer(bundle.inputs.scaled(inputs))
        unfamiliar = bundle.safeguards.unfamiliar(traits)
        sides = (each.band.sides(logits[:, at]) for at, each in enumerate(bundle.each_question))
        decisions = torch.stack([1 + above.int() - below.int() for below, above in sides], 1)
        decisions = decisions.masked_fill(unfamiliar.view(-1, *[1] * (logits.ndim - 1)), 1)
        asked = slice(None) if bundle.description.questions else 0
        return logits[:, asked].sigmoid(), decisions[:, asked], unfamiliar


def export(config: ExportConfig) -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("export needs the onnx extra: pip install onnx onnxscript onnxruntime")
    bundle, out = load_bundle(locate(config.model)), locate(config.out)
    out = out if out.suffix.lower() == ".onnx" else out / "model.onnx"
    with replacing(out.parent, [out.name], [config.model]) as folder:
        content, difference = _checked_graph(bundle)
        (folder / out.name).write_bytes(content)
    print(f"Wrote {out}. In onnxruntime its probabilities are within {difference:.1g} of PyTorch's.")


def _checked_graph(bundle: Bundle) -> tuple[bytes, float]:
    if bundle.inputs[0].any_shape:
        raise UserError("A graph has one shape, so export cannot take a model that segments volumes.")
    if bundle.description.architecture.parameters > MOST_PARAMETERS:
        raise UserError(f"export takes models of at most {MOST_PARAMETERS:,} parameters.")
    deployed, examples = Deployed(bundle).eval(), partial(_examples, bundle.description.preprocessing)
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            deployed,
            kwargs={"inputs": examples(2)},
            input_names=list(examples(2)),
            output_names=OUTPUTS,
            dynamic_shapes={"inputs": {name: {0: batch} for name in examples(2)}},
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["pnpscale"] = json.dumps(dataclasses.asdict(bundle.description))
    content = program.model_proto.SerializeToString()
    difference = _difference(content, deployed, [examples(1), examples(5)])
    if not difference <= TOLERANCE:
        raise UserError(f"Nothing was written: onnxruntime's probabilities differ by {difference:.2g}.")
    return content, difference


def _examples(preprocessing: Preprocessing, count: int) -> Batch:
    random, symbols = np.random.default_rng(0), preprocessing.rows.symbols if preprocessing.rows else 0
    limits = {"images": 256, "pictured": 2, "symbols": symbols, "values": 3}
    return {
        name: torch.from_numpy(random.integers(limits[name], size=(count, *shape)).astype(kind))
        for name, kind, shape in Inputs(preprocessing).layout
    }


@torch.no_grad()
def _difference(content: bytes, deployed: Deployed, batches: list[Batch]) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    theirs = [session.run(None, {name: each[name].numpy() for name in each})[0] for each in batches]
    ours = [deployed(each)[0] for each in batches]
    return float(np.abs(np.concatenate(theirs) - np.concatenate(ours)).max())
