"""The learning marks: python benchmarks/learning.py [--only GROUP] [--json]. A miss exits with 1."""

import argparse
import importlib
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from learning_suite.checks import Check
from learning_suite.runs import Logs, Run, Workbench

CARTPOLE, PENDULUM, ACROBOT, TAXI = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "Taxi-v4"
SEEDS = range(5)


@dataclass(frozen=True)
class Mark:
    """`summary` of the runs' mean returns must reach `target`."""

    name: str
    runs: list[Run]
    target: float | Callable[[Workbench, list[float]], float]
    summary: Callable[[list[float]], float] = statistics.mean


def online(env: str, prefill: int, episodes: tuple[int, int], rates: tuple[float, ...], **more: Any) -> Run:
    """`episodes` are to train and to judge; `rates` are gamma, target rate, learning rate and batch size."""
    settings = dict(zip(("gamma", "target_rate", "learning_rate", "batch_size"), rates, strict=True))
    playing = {"prefill": prefill, "episodes": episodes[0], "time_limit": 200, **more.pop("online", {})}
    horizon = more.pop("horizon", None)
    return Run(env, {"steps": 10**6, "online": playing, **settings, **more}, None, episodes[1], horizon)


def online_marks() -> Iterator[Mark]:
    """With ReAgent's budgets. Its marks for CartPole-v0 keep that version's limit of 200 steps."""
    short, quantiles, pendulum = {"horizon": 200}, (0.9, 0.05, 0.001, 512), (0.99, 0.005, 0.001, 256)
    grid = online("MiniGrid-Empty-5x5-v0", 512, (125, 20), (0.99, 0.1, 0.01, 512), online={"update_every": 3})
    two_episodes = {"online": {"round_episodes": 2}, **short}
    runs = {
        "dqn": (100, online(CARTPOLE, 30_000, (120, 20), (0.99, 0.2, 0.01, 512), algorithm="dqn", **short)),
        "dqn on a grid": (0.9, grid),
        "qrdqn": (100, online(CARTPOLE, 20_000, (40, 20), quantiles, algorithm="qrdqn", atoms=11)),
        "c51": (
            100,
            online(CARTPOLE, 20_000, (40, 20), quantiles, algorithm="c51", atoms=21, q_min=0, q_max=40),
        ),
        "parametric_dqn": (
            100,
            online(CARTPOLE, 20_000, (90, 20), (0.99, 0.1, 0.001, 1024), algorithm="parametric_dqn"),
        ),
        "parametric sarsa": (
            100,
            online(
                CARTPOLE,
                25_000,
                (30, 20),
                (0.99, 0.2, 0.05, 1024),
                algorithm="parametric_dqn",
                maxq=False,
                **short,
            ),
        ),
        "discrete crr": (
            100,
            online(CARTPOLE, 5_000, (25, 20), (0.99, 0.2, 0.001, 256), algorithm="crr", **short),
        ),
        "sac": (-500, online(PENDULUM, 20_000, (40, 20), pendulum, algorithm="sac", entropy_temperature=0.3)),
        "continuous crr": (-500, online(PENDULUM, 10_000, (40, 20), pendulum, algorithm="crr")),
        "td3": (
            -750,
            online(
                PENDULUM,
                5_000,
                (40, 20),
                (0.99, 0.005, 0.01, 256),
                algorithm="td3",
                optimizers={"actor": {"learning_rate": 0.005}},
            ),
        ),
        "ddpg": (-750, online(PENDULUM, 5_000, (40, 20), pendulum, algorithm="ddpg")),
        "ppo": (
            180,
            online(CARTPOLE, 1_000, (1_000, 100), (0.99, 1, 0.001, 1), algorithm="ppo", **two_episodes),
        ),
        "reinforce": (
            180,
            online(CARTPOLE, 1_000, (600, 100), (0.99, 1, 0.003, 1), algorithm="reinforce", **two_episodes),
        ),
    }
    for name, (target, run) in runs.items():
        yield Mark(f"online {name}, {run.env}", [run], target)


def offline(logs: Logs, **settings: Any) -> Run:
    return Run(logs.env, {"seed": logs.seed, **settings}, logs)


def random_log_marks() -> Iterator[Mark]:
    cartpole = [Logs(CARTPOLE, 30_000, seed) for seed in SEEDS]
    pendulum = [Logs(PENDULUM, 40_000, seed) for seed in SEEDS]
    dqn = {
        "algorithm": "dqn",
        "steps": 20 * 30_000 // 512,
        "batch_size": 512,
        "target_rate": 0.1,
        "learning_rate": 0.01,
    }
    sac = {
        "algorithm": "sac",
        "steps": 80 * 40_000 // 1024,
        "batch_size": 1024,
        "target_rate": 0.5,
        "gamma": 0.9,
    }
    yield Mark(f"offline dqn, {CARTPOLE}", [Run(CARTPOLE, dqn, cartpole[0], 50, 200)], 120)
    yield Mark(f"offline sac, {PENDULUM}", [Run(PENDULUM, sac, pendulum[0], 30)], -1000)
    yield Mark(f"default, random {CARTPOLE}, mean of 5", [offline(logs) for logs in cartpole], 475)
    yield Mark(f"default, random {CARTPOLE}, worst of 5", [offline(logs) for logs in cartpole], 400, min)
    yield Mark(f"default, random {PENDULUM}, mean of 3", [offline(logs) for logs in pendulum[:3]], -200)
    yield Mark(f"default, random {TAXI}", [offline(Logs(TAXI, 100_000))], 0)
    for algorithm, each in (
        ("bcq", cartpole),
        ("cql", cartpole),
        ("cql", pendulum),
        ("iql", pendulum),
        ("td3_bc", pendulum),
    ):
        runs = [offline(logs, algorithm=algorithm) for logs in each]

        def three_errors_above(bench: Workbench, returns: list[float], each: list[Logs] = each) -> float:
            return bench.logged_return(each[0]) + 3 * statistics.stdev(returns) / len(returns) ** 0.5

        yield Mark(f"{algorithm} above its logger, random {each[0].env}", runs, three_errors_above)


def teacher_marks() -> Iterator[Mark]:
    acrobot = Run(ACROBOT, {"algorithm": "dqn"})
    pendulum = offline(Logs(PENDULUM, 40_000))
    cartpole = offline(Logs(CARTPOLE, 30_000))
    yield Mark(
        f"default, {ACROBOT} with epsilon 0.5",
        [offline(Logs(ACROBOT, 50_000, 0, acrobot, {"epsilon": 0.5}))],
        -120,
    )
    for teacher, exploration in (
        (cartpole, {"epsilon": 0.05}),
        (acrobot, {"epsilon": 0.05}),
        (pendulum, {"noise": 0.1}),
    ):
        logs = Logs(teacher.env, 30_000, 0, teacher, exploration)

        def logged(bench: Workbench, _: list[float], logs: Logs = logs) -> float:
            return bench.logged_return(logs)

        def nine_tenths(bench: Workbench, _: list[float], teacher: Run = teacher) -> float:
            return bench.mean_return(teacher) - 0.1 * abs(bench.mean_return(teacher))

        yield Mark(f"default not below its logger, narrow {logs.env}", [offline(logs)], logged)
        yield Mark(f"bc within 10% of its teacher, {logs.env}", [offline(logs, algorithm="bc")], nine_tenths)


def checks_of(*modules: str) -> list[Mark | Check]:
    return [check for name in modules for check in importlib.import_module(name).checks()]


GROUPS: dict[str, Callable[[], list[Mark | Check]]] = {
    "control": lambda: [*online_marks(), *random_log_marks(), *teacher_marks()],
    "slates": lambda: checks_of("learning_suite.seq2slate", "learning_suite.slateq"),
    "models": lambda: checks_of("learning_suite.synthetic_rewards", "learning_suite.world_models"),
}


def judge(mark: Mark, bench: Workbench) -> dict[str, Any]:
    returns = [bench.mean_return(run) for run in mark.runs]
    value, target = (
        mark.summary(returns),
        mark.target(bench, returns) if callable(mark.target) else mark.target,
    )
    return {"name": mark.name, "value": value, "target": target, "met": value >= target}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=GROUPS, help="one group of marks")
    parser.add_argument("--match", default="", help="only the marks whose name has this pattern")
    parser.add_argument("--slow", action="store_true", help="also the marks that take over five minutes each")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument(
        "--work", type=Path, help="keep datasets and models here, and reuse those that are there"
    )
    flags = parser.parse_args()
    groups = [GROUPS[flags.only]] if flags.only else GROUPS.values()
    marks = [mark for group in groups for mark in group() if re.search(flags.match, mark.name)]
    marks = [mark for mark in marks if flags.slow or not (isinstance(mark, Check) and mark.slow)]
    if not marks:
        parser.error(f'no mark has "{flags.match}" in its name')
    with tempfile.TemporaryDirectory() as scratch:
        bench = Workbench(flags.work or Path(scratch), flags.device, flags.processes)
        played, checks = ([mark for mark in marks if isinstance(mark, kind)] for kind in (Mark, Check))
        bench.complete([run for mark in played for run in mark.runs])
        results = [judge(mark, bench) for mark in played]
        with ProcessPoolExecutor(flags.processes, mp_context=get_context("spawn")) as pool:
            results += pool.map(partial(Check.judge, work=bench.folder), checks)
    if flags.json:
        print(json.dumps({"results": results}))
    else:
        for each in results:
            outcome = "met" if each["met"] else "MISSED"
            print(f"{each['name']:58} {each['value']:9.3f} {each['target']:9.3f}  {outcome}")
    return 0 if all(each["met"] for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
