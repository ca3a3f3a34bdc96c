"""d3rlpy's side of network_peers.py. It runs in d3rlpy's own environment, and answers each line of JSON."""

import json
import sys
import time
from contextlib import redirect_stdout

import d3rlpy
import numpy as np
import torch

VERSION = "2.8.1"
CONFIGS = {"cql": d3rlpy.algos.DiscreteCQLConfig, "dqn": d3rlpy.algos.DoubleDQNConfig}
HIDDEN, STEPS = [64, 64], 4_000
SETTINGS = {"batch_size": 256, "learning_rate": 1e-3, "target_update_interval": 100}
"""d3rlpy's defaults are for millions of steps on Atari: at 8,000, the target would never be updated."""


def learn(algorithm: str, gamma: float, actions: int, transitions: str, weights: str) -> float:
    """Write the Q-network's layers. Returns the CPU seconds.

    These are the updates of `fit`, whose row-by-row sampler would take most of the time.
    """
    started = time.process_time()
    with np.load(transitions) as stored:
        state, action, reward, terminal, rows = (
            stored[name] for name in ("state", "action", "reward", "terminal", "rows")
        )
    d3rlpy.seed(0)
    encoder = d3rlpy.models.VectorEncoderFactory(HIDDEN)
    learner = CONFIGS[algorithm](gamma=gamma, encoder_factory=encoder, **SETTINGS).create(device="cpu:0")
    learner.create_impl(state.shape[1:], actions)
    for now in np.random.default_rng(0).choice(rows, (STEPS, learner.batch_size)):
        following = (now + 1) % len(state)
        batch = d3rlpy.dataset.TransitionMiniBatch(
            observations=state[now],
            actions=action[now, None],
            rewards=reward[now, None],
            next_observations=state[following],
            next_actions=action[following, None],
            terminals=terminal[now, None],
            intervals=np.ones((len(now), 1), np.float32),
            transitions=[],
        )
        learner.update(batch)
    layers = [each for each in learner.impl.q_function[0].modules() if isinstance(each, torch.nn.Linear)]
    arrays = [torch.column_stack([each.weight, each.bias]).detach().numpy() for each in layers]
    sample = state[:1_000]
    np.savez(weights, *arrays, sample=sample, chosen=learner.predict(sample))
    return time.process_time() - started


def main() -> None:
    if d3rlpy.__version__ != VERSION:
        sys.exit(f"This is d3rlpy {d3rlpy.__version__}, not {VERSION}.")
    torch.set_num_threads(1)
    for line in sys.stdin:
        with redirect_stdout(None):  # d3rlpy logs there.
            answer = learn(**json.loads(line))
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
