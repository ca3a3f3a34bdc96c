"""Runs exported files where Timeloom cannot be imported: `run_exports.py FOLDER`.

For each NAME.onnx or NAME.pt2, and each NAME.CASE.npz of inputs, it saves the outputs and the metadata.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch

sys.modules["timeloom"] = None


def open_onnx(file):
    session = onnxruntime.InferenceSession(file)
    names = [output.name for output in session.get_outputs()]
    metadata = session.get_modelmeta().custom_metadata_map
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), metadata


def open_pt2(file):
    metadata = {"model_id": ""}  # Torch fills only a dict that is not empty.
    program = torch.export.load(file, extra_files=metadata)
    policy = program.module()
    networks = {name.split(".")[2] for name in program.state_dict}
    return lambda inputs: policy(*map(torch.tensor, inputs.values())), metadata | {
        "networks": sorted(networks)
    }


folder = Path(sys.argv[1])
for file in [*folder.glob("*.onnx"), *folder.glob("*.pt2")]:
    run, metadata = (open_onnx if file.suffix == ".onnx" else open_pt2)(file)
    Path(f"{file}.json").write_text(json.dumps(metadata))
    for case in folder.glob(f"{file.stem}.case*.npz"):
        np.savez(f"{file}{case.suffixes[0]}.npz", **run(dict(np.load(case))))
