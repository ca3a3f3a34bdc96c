"""A report's drivers and segments on development worlds, against what is known of them.

Three claims: the true drivers come first; the intervals of a report's segments all hold their true gains in
95%; and with no true effect, at most 1 report in 20 calls a segment a winner or a loser. With --work it
resumes where it was stopped. After changing `evaluate`, delete `reports` in that folder.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from cpe_suite.cases import remembered
from production_suite.cases import model_policy
from production_suite.datasets import write_log
from production_suite.policies import untrained_policies
from scipy.stats import binom

from timeloom.pipeline.progress import log as progress_log
from timeloom.pipeline.worlds.families import make_world
from timeloom.pipeline.worlds.process import Outcome, draw_actions
from timeloom.pipeline.worlds.simulation import Users
from timeloom.pipeline.worlds.world import Policy, TablePolicy, World
from timeloom.rl import evaluate, train
from timeloom.rl.cpe.explanation.rules import holds
from timeloom.rl.report.schema import Condition

CHANGING = {"f_fatigue", "f_has_news", "f_habit"}
KINDS = (
    ("fatigue", "best", None),
    ("no_effect", "best", None),
    ("fatigue", "rested", 3),
    ("no_effect", "rule", None),
    ("coupons", "trained", None),
    ("habit", "rested", 20),
    ("no_effect", "rested", 3),
    ("fatigue", "trained", None),
    ("hidden_fatigue", "rule", None),
    ("no_effect", "best", 1),
    ("quiet_fatigue", "rested", 5),
    ("quiet_habit", "rested", 10),
)
"""The family, the policy and the horizon. A short one makes the first value of a changing feature matter."""
GAMMA, FEATURES, EPSILON = 0.99, 20, 0.1
_EXACT_USERS, _SIMULATED_USERS = 100_000, 10_000


@dataclass(frozen=True)
class Case:
    family: str
    policy: str
    horizon: int | None
    seed: int
    rows: int
    fit_steps: int

    @property
    def name(self) -> str:
        return "-".join(map(str, vars(self).values()))


def cases(rounds: int, rows: int, fit_steps: int) -> Iterator[Case]:
    """Each has a world and a log of its own, of an even seed. The kinds take turns."""
    for place in range(rounds * len(KINDS)):
        yield Case(*KINDS[place % len(KINDS)], 2 * place, rows, fit_steps)


def world_of(case: Case) -> World:
    """A quiet one has short episodes and little noise, so that an estimate's bias is not lost in it."""
    if not case.family.startswith("quiet_"):
        return make_world(case.family, case.seed, features=FEATURES)
    world = make_world(case.family.removeprefix("quiet_"), case.seed, features=FEATURES, exploration=0.5)
    mean = world.process.moments("reward")[0]
    outcomes = {"reward": Outcome(np.ones_like(mean), mean, sigma=0.6)}
    return replace(world, process=replace(world.process, outcomes=outcomes), steps=case.horizon)


def true_cost(world: World, policy: TablePolicy, horizon: int | None) -> float:
    """What a greedy policy loses at an epsilon of `EPSILON`."""
    process, table = world.process, policy.over(min(world.steps, horizon or world.steps))
    mixed = (1 - EPSILON) * table + EPSILON * process.allowed / process.allowed.sum(1, keepdims=True)
    return float(process.start @ (process.values(table, GAMMA)[1] - process.values(mixed, GAMMA)[1])[0])


def rested(world: World) -> TablePolicy:
    """The logger, but silent wherever a changing trait is in the upper half of its range."""
    level = np.unravel_index(np.arange(len(world.incumbent)), world.shape)[-1]
    silent = (level >= world.shape[-1] // 2)[:, None]
    return TablePolicy(world, np.where(silent, np.eye(len(world.actions))[0], world.incumbent)[None])


def true_gains(world: World, policy: Policy, horizon: int | None) -> tuple[Users, np.ndarray]:
    """New users, and what the policy gains on each: exactly for a table, and otherwise along one episode.

    There it is the sum of the logger's advantages, by the performance difference lemma.
    """
    steps, random = min(world.steps, horizon or world.steps), np.random.default_rng(0)
    q, logged = world.process.values(world.logger.over(steps), GAMMA)
    if isinstance(policy, TablePolicy):
        users = Users.arriving(world, _EXACT_USERS, random)
        return users, (world.process.values(policy.over(steps), GAMMA)[1] - logged)[0, users.state]
    first = users = Users.arriving(world, _SIMULATED_USERS, random)
    gains = np.zeros(_SIMULATED_USERS)
    for step in range(steps if np.ptp(q, axis=2).max() > 1e-12 else 0):
        choices = world.probabilities(policy, users.frame(), users.state)
        gains[users.ids] += GAMMA**step * (
            (choices * q[step, users.state]).sum(1) - logged[step, users.state]
        )
        users = users.after(draw_actions(choices, random), random)[1]
    return first, gains


def run_case(case: Case) -> dict:
    world = world_of(case)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_log(world, case.rows, case.seed, Path(scratch, "dataset"), with_metrics=False)
        if case.policy == "trained":
            train(data, given := Path(scratch, "model"), algorithm="effect_trees", gamma=GAMMA, cpe=False)
            policy = model_policy(world, given)
        else:
            untrained = case.policy != "rested" and untrained_policies(world, case.seed)
            given = policy = untrained[case.policy] if untrained else rested(world)
        started = time.process_time()
        report = evaluate(data, given, gamma=GAMMA, horizon=case.horizon, fit_steps=case.fit_steps)
        seconds = time.process_time() - started
    users, gains = true_gains(world, policy, case.horizon)
    frame, segments = users.frame(), []
    for each in report["segments"]:
        rule = [Condition(**condition) for condition in each["conditions"]]
        own = {key: each[key] for key in ("rule", "share", "difference", "verdict")}
        changes = any(condition.feature in CHANGING for condition in rule)
        segments.append(own | {"truth": float(gains[holds(rule, frame)].mean()), "changes": changes})
    reads = [world.drivers[0], "f_000", "f_001"] if case.policy == "rule" else world.drivers
    cost = next(each["cost"] for each in report["exploration"]["levels"] if each["epsilon"] == EPSILON)
    is_known = cost and isinstance(policy, TablePolicy)
    return vars(case) | {
        "cost": {"difference": cost, "truth": true_cost(world, policy, case.horizon)} if is_known else None,
        "episodes": report["episodes"],
        "drivers": [each | {"is_true": each["feature"] in reads} for each in report["drivers"]],
        "segments": segments,
        "difference": report["difference"],
        "truth": float(gains.mean()),
        "cpu_seconds": seconds,
    }


def covers(found: dict) -> bool:
    return found["difference"]["lower"] - 1e-9 <= found["truth"] <= found["difference"]["upper"] + 1e-9


def summarise(done: list[dict]) -> dict:
    """Each figure is a count and its total. A rate is missed if so few would be seen in under 5% of runs."""

    def count(flags: Iterator[bool]) -> tuple[int, int]:
        found = list(flags)
        return sum(found), len(found)

    parted = [case for case in done if len(case["segments"]) > 1]
    estimated = [own for case in parted if (own := [each for each in case["segments"] if each["difference"]])]
    segments = [each for own in estimated for each in own]
    driven = [case for case in done if case["drivers"]]
    figures = {
        "first_driver_is_true": count(case["drivers"][0]["is_true"] for case in driven),
        "first_driver_is_true_of_models": count(
            case["drivers"][0]["is_true"] for case in driven if case["policy"] == "trained"
        ),
        "no_useless_driver_before_a_true_one": count(
            (flags := [each["is_true"] for each in case["drivers"]]) == sorted(flags, reverse=True)
            for case in driven
        ),
        "reports_with_several_segments": (len(parted), len(done)),
        "segments_with_an_interval": (len(segments), sum(len(case["segments"]) for case in parted)),
        "reports_whose_segments_all_cover": count(all(map(covers, own)) for own in estimated),
        "segments_that_cover": count(map(covers, segments)),
        "segments_of_changing_features_that_cover": count(
            covers(each) for each in segments if each["changes"]
        ),
        "costs_of_exploring_that_cover": count(covers(case["cost"]) for case in done if case["cost"]),
        "segment_verdicts_that_are_right": count(
            each["truth"] * (1 if each["verdict"] == "better" else -1) > 1e-9
            for each in segments
            if each["verdict"] != "inconclusive"
        ),
        "no_effect_reports_without_a_winner_or_loser": count(
            all(each["verdict"] == "inconclusive" for each in case["segments"])
            for case in done
            if case["family"] == "no_effect"
        ),
    }
    claims = (
        "first_driver_is_true",
        "reports_whose_segments_all_cover",
        "no_effect_reports_without_a_winner_or_loser",
    )
    missed = [name for name in claims if not figures[name][1] or binom.cdf(*figures[name], 0.95) < 0.05]
    return {"passed": not missed, "missed": missed, "figures": figures, "cases": done}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", type=Path, help="a folder in which to keep each case's result")
    parser.add_argument("--rounds", type=int, default=20, help=f"of {len(KINDS)} reports each")
    parser.add_argument("--rows", type=int, default=100_000, help="of each log")
    parser.add_argument("--fit-steps", type=int, default=2000, help="the setting of evaluate")
    parser.add_argument("--cpu-minutes", type=float, default=np.inf, help="start no case after so many")
    options = parser.parse_args()
    torch.set_num_threads(1)
    progress_log.setLevel(logging.ERROR)
    done = []
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases(options.rounds, options.rows, options.fit_steps):
            file = (options.work or Path(scratch)) / "reports" / f"{case.name}.json"
            if file.exists() or time.process_time() < 60 * options.cpu_minutes:
                done.append(remembered(file, partial(run_case, case)))
                print(f"{case.name}: {len(done[-1]['segments'])} segments", file=sys.stderr)
    summary = summarise(done)
    if options.json:
        print(json.dumps(summary))
    else:
        for name, (found, total) in summary["figures"].items():
            print(f"{name.replace('_', ' ')}: {found} of {total}{' MISSED' * (name in summary['missed'])}")
    sys.exit(not summary["passed"])


if __name__ == "__main__":
    main()
