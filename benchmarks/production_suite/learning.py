"""The default of `train` from log to gate, and its peers on the same train split, against the truth.

Each learner has a folder, with a file for each log, so that they can be run apart.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

from cpe_suite.cases import remembered

from production_suite.cases import PARTS, TIMED, Bench, model_policy
from production_suite.figures import answers, show_time, time_figure
from production_suite.learning_figures import LEARNERS, show_part, summarise_part
from production_suite.network_peers import d3rlpy_network
from production_suite.transitions import Transitions
from production_suite.tree_peers import prototype, reward_trees
from timeloom.pipeline import TimeloomError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.worlds.truth import Truth, best_policy, truth
from timeloom.pipeline.worlds.world import Policy, TablePolicy
from timeloom.rl import RefusedError, evaluate, export, train
from timeloom.rl.cpe.data.horizon import default_horizon

GAMMA = 0.99
EARLIER_DEFAULT = {"algorithm": "cql", "cpe": False}
"""Release 0.1.0's default, without its scores on the select split. That makes it quicker, and the limit
stricter."""
MOST_TIMES = 4

_TRUTH_ROWS = 40_000
_ENDLESS_STEPS = 250
"""Only ICU-Sepsis has no last step and no horizon. After this many, a discounted millionth is left."""
_TREE_PEERS = {"prototype": prototype, "reward_trees": reward_trees}


def references(bench: Bench) -> dict:
    """The exact values that a learner is held against, at the horizon that a report has by default."""

    def work_out() -> dict:
        world, horizon = bench.world, default_horizon(Dataset.open(bench.dataset()), "eval", None).length
        best = truth(world, best_policy(world, GAMMA, horizon), GAMMA, horizon)
        constants = {name: _exact_value(world.constant(name), horizon) for name in world.actions}
        return {
            "log": bench.log.name,
            "family": bench.log.family,
            "part": bench.log.part,
            "rows": bench.log.rows,
            "horizon": horizon,
            "logged": best.logged,
            "best": best.value,
            "no_exploration": _exact_value(world.logger_without_exploration, horizon),
            "best_constant": max(constants.values()),
            "best_constant_action": max(constants, key=constants.get),
        }

    return remembered(bench.folder / "references.json", work_out)


def _exact_value(policy: TablePolicy, horizon: int | None) -> float:
    """The value that `truth` gives, without the bound, which takes most of its time."""
    process, limits = policy.world.process, filter(None, (policy.world.steps, horizon))
    return float(
        process.start @ process.values(policy.over(min(limits, default=_ENDLESS_STEPS)), GAMMA)[1][0]
    )


def result_file(bench: Bench, learner: str) -> Path:
    return bench.work / learner / f"{bench.log.name}.json"


def is_run_on(bench: Bench, learner: str) -> bool:
    """Peers are compared by their share of the gain, so they are not run where there is none."""
    return learner == "timeloom" or bench.log.family != "no_effect"


def run_log(bench: Bench, learner: str) -> None:
    """A log that Timeloom refuses is not stored, and counts as not run."""
    if not is_run_on(bench, learner):
        return
    run = partial(run_timeloom, bench) if learner == "timeloom" else partial(run_peer, bench, learner)
    try:
        result = remembered(result_file(bench, learner), run)
    except TimeloomError as error:
        print(f"{bench.log.name} {learner}: error: {error}", file=sys.stderr)
        return
    known = references(bench)
    gain, attainable = (value / known["logged"] - 1 for value in (result["value"], known["best"]))
    outcome = f"{gain:+.1%} of {attainable:+.1%} in {result['cpu_seconds']:.0f} CPU s"
    print(f"{bench.log.name} {learner}: {outcome} {result.get('verdict', '')}".strip(), file=sys.stderr)


def run_timeloom(bench: Bench) -> dict:
    """`train`, `evaluate` and `export --require`, all at their defaults."""
    data, folder = bench.dataset(), result_file(bench, "timeloom").with_suffix("")
    model, started = folder / "model", time.process_time()
    summary = train(data, model, overwrite=True)
    trained = time.process_time()
    report = evaluate(data, model, folder / "report", overwrite=True)
    evaluated = time.process_time()
    if (report["gamma"], report["horizon"]) != (GAMMA, references(bench)["horizon"]):
        raise RuntimeError(
            f"The report of {bench.log.name} has another gamma or horizon than the references."
        )
    try:
        published = export(model, folder / "policy.onnx", overwrite=True, require=folder / "report")[
            "published"
        ]
    except RefusedError:
        published = False
    known = _truth(bench, model_policy(bench.world, model))
    return {
        "value": known.value,
        "standard_error": known.standard_error,
        "cpu_seconds": trained - started,
        "algorithm": summary["algorithm"],
        "choice": summary.get("choice"),
        **answers(report)["timeloom"],
        "bound": known.bound(bench.episodes()),
        "published": published,
        "reasons": report["reasons"],
        "evaluate_cpu_seconds": evaluated - trained,
    }


def run_peer(bench: Bench, peer: str) -> dict:
    data, started = bench.dataset(), time.process_time()
    log = Transitions.read(data)
    if peer in _TREE_PEERS:
        scores, elsewhere = _TREE_PEERS[peer](log, GAMMA), 0.0
    else:
        scores, elsewhere = d3rlpy_network(peer.removeprefix("d3rlpy_"), log, GAMMA)
    seconds = time.process_time() - started + elsewhere
    known = _truth(bench, log.greedy_policy(bench.world, scores))
    return {"value": known.value, "standard_error": known.standard_error, "cpu_seconds": seconds}


def _truth(bench: Bench, policy: Policy) -> Truth:
    return truth(bench.world, policy, GAMMA, references(bench)["horizon"], rows=_TRUTH_ROWS)


def timing_file(work: Path) -> Path:
    return work / "timeloom" / "timing.json"


def run_timing(work: Path) -> None:
    bench = Bench(TIMED, work / "timed")

    def seconds(**settings: object) -> float:
        data, started = bench.dataset(), time.process_time()
        train(data, bench.folder / "model", overwrite=True, **settings)
        return time.process_time() - started

    def both() -> dict:
        seconds(**EARLIER_DEFAULT, steps=1)  # The first call pays for imports.
        return {"before": seconds(**EARLIER_DEFAULT), "seconds": seconds()}

    remembered(timing_file(work), both)


def summarise(chosen: list[Bench], work: Path) -> dict:
    """Of the runs that the work folder holds. The targets are those of the last part that has any."""
    logs, not_run = [], 0
    for bench in chosen:
        files = {name: result_file(bench, name) for name in LEARNERS if is_run_on(bench, name)}
        runs = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
        not_run += len(files) - len(runs)
        if runs:
            logs.append(references(bench) | {"runs": runs})
    parts = {name: summarise_part(own) for name in PARTS if (own := [c for c in logs if c["part"] == name])}
    timing = None
    if (file := timing_file(work)).exists():
        timing = time_figure(**json.loads(file.read_text()), most=MOST_TIMES)
    is_met = bool(logs) and not not_run and not [*parts.values()][-1]["missed"]
    return {
        "passed": is_met and (timing is None or timing["passed"]),
        "not_run": not_run,
        "timing": timing,
        "parts": parts,
        "logs": logs,
    }


def show(summary: dict) -> None:
    for name, part in summary["parts"].items():
        show_part(name, part)
    count = sum(len(log["runs"]) for log in summary["logs"])
    print(f"\n{count} runs on {len(summary['logs'])} logs; {summary['not_run']} not run.")
    if timing := summary["timing"]:
        what = f"Training on {TIMED.rows:,} rows of {TIMED.features} features"
        show_time(what, timing, "of cql with cpe=false")
