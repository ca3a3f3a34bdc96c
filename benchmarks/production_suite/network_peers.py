"""d3rlpy's discrete CQL and Double DQN. They learn in d3rlpy's own environment, and act here."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from production_suite.transitions import Scores, Transitions

D3RLPY_PYTHON = Path(__file__).parents[2] / ".venv-d3rlpy/bin/python"


def d3rlpy_network(algorithm: str, log: Transitions, gamma: float) -> tuple[Scores, float]:
    """The Q-values, and the CPU seconds that d3rlpy took. Rewards are scaled as in `train`."""
    encode = _encoder(log)
    columns = {"action": log.action, "reward": log.reward / np.sqrt(np.mean(log.reward**2))}
    columns = {name: np.float32(values) for name, values in (columns | {"terminal": log.terminal}).items()}
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: f"{scratch}/{name}.npz" for name in ("transitions", "weights")}
        np.savez(files["transitions"], state=encode(log.state), rows=np.flatnonzero(log.is_whole), **columns)
        seconds = _ask({"algorithm": algorithm, "gamma": gamma, "actions": len(log.actions), **files})
        with np.load(files["weights"]) as stored:
            layers = [stored[name] for name in stored if name.startswith("arr_")]
            sample, chosen = stored["sample"], stored["chosen"]
    if np.mean(_forward(layers, sample).argmax(1) == chosen) < 0.99:
        raise RuntimeError("The weights that d3rlpy handed back do not choose as its `predict` does.")
    return lambda state: _forward(layers, encode(state)), seconds


def _encoder(log: Transitions) -> Callable[[np.ndarray], np.ndarray]:
    """Standardised numbers, with a flag for each that can be missing, and one-hot texts."""
    numbers = np.delete(np.arange(len(log.features)), log.texts)
    seen = log.state[:, numbers]
    mean, spread = np.nanmean(seen, 0, np.float64), np.nanstd(seen, 0, np.float64)
    gappy = numbers[np.isnan(seen).any(0)]

    def encode(state: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((state[:, numbers] - mean) / np.where(spread > 0, spread, 1))
        hot = [state[:, [each]] == np.arange(len(log.features[each].categories)) for each in log.texts]
        return np.hstack([scaled, np.isnan(state[:, gappy]), *hot], dtype=np.float32)

    return encode


def _forward(layers: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """A layer's last column is its bias."""
    for depth, layer in enumerate(layers):
        inputs = (np.maximum(inputs, 0) if depth else inputs) @ layer[:, :-1].T + layer[:, -1]
    return inputs


def _ask(request: dict) -> float:
    peer = _peer()
    print(json.dumps(request), file=peer.stdin, flush=True)
    if not (answer := peer.stdout.readline()):
        raise RuntimeError("d3rlpy failed. Its error is above.")
    return json.loads(answer)


@cache
def _peer() -> subprocess.Popen:
    """It is slow to start, so it stays until this process ends, which closes its input."""
    command = [D3RLPY_PYTHON, "-I", Path(__file__).with_name("peer_d3rlpy.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
