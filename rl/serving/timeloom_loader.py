"""The loader module of a policy in MLflow. Each logged model has a copy, which is imported by this name."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _load_pyfunc(folder: str) -> Any:
    if find_spec("timeloom") is None:
        sys.path.append(str(Path(folder, "timeloom.zip")))
    from timeloom.rl.serving.frames import FramePredictor

    return FramePredictor(Path(folder, "policy.onnx"))
