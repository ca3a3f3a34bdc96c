"""How close `evaluate` comes to the truth, for a barely trained and a trained policy on random logs.

Usage: python benchmarks/evaluate_accuracy.py [--env ID ...] [--seeds N ...] [--rows N]
"""

import argparse
import tempfile
import time
from pathlib import Path

from timeloom.pipeline import collect, rollout
from timeloom.pipeline.spark import prepare
from timeloom.pipeline.spark.session import spark_session
from timeloom.rl import evaluate, load_policy, train

TRAINING_STEPS = (1, 2000)


def measure(env: str, dataset: Path, steps: int, seed: int) -> str:
    model = dataset.with_name(f"{dataset.name}-model-{steps}")
    train(dataset, model, steps=steps, seed=seed, threads=1)
    started = time.process_time()
    report = evaluate(dataset, model, seed=seed)
    seconds = time.process_time() - started
    played = rollout(env, load_policy(model), episodes=300, gamma=report["gamma"], horizon=report["horizon"])
    dm, logged = report["estimates"]["dm"], report["estimates"]["logged"]
    return (
        f"{env} seed {seed}, {steps} steps: logged {logged['value']:.3g}, "
        f"true {played['mean_discounted_return']:.3g} (standard error {played['discounted_stderr']:.2g}), "
        f"dm {dm['value']:.3g} ({dm['lower']:.3g} to {dm['upper']:.3g}), {report['verdict']}, "
        f"{seconds:.0f} CPU seconds. {dm['reason'] or ''}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", nargs="+", default=["CartPole-v1", "FrozenLake-v1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", type=int, default=30_000)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = {(env, seed): Path(folder, f"{env}-{seed}") for env in chosen.env for seed in chosen.seeds}
        with spark_session() as spark:
            for (env, seed), dataset in cases.items():
                collect(env, chosen.rows, f"{dataset}-timeline", seed=seed)
                prepare(f"{dataset}-timeline", dataset, spark=spark)
        for (env, seed), dataset in cases.items():
            for steps in TRAINING_STEPS:
                print(measure(env, dataset, steps, seed), flush=True)


if __name__ == "__main__":
    main()
