"""python -m pnpscale"""

import pnpscale

COMMANDS = {
    "pack": "Check and split your cases, and write the shards that train reads.",
    "train": "Train a model and certify its undecided band.",
    "pretrain": "Learn features without labels, for train to start from.",
    "study": "Find out what limits a model, or search for a config.",
    "predict": "Answer P, not-P or undecided for new cases.",
    "evaluate": "Measure a model on labelled cases.",
    "calibrate": "Fit a new band on labelled cases.",
    "export": "Write a model as ONNX.",
}

print(f"pnpscale {pnpscale.__version__}\n\nusage: python -m pnpscale.COMMAND key=value ... (or --help)\n")
print("\n".join(f"  {name:<11}{text}" for name, text in COMMANDS.items()))
