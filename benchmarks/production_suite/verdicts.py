"""The verdict of `evaluate`, against exact values and the efficiency bound."""

import json
import sys
import time
from functools import partial
from pathlib import Path

from cpe_suite.cases import remembered

from production_suite.cases import PARTS, POLICIES, TIMED, Bench
from production_suite.figures import answers, show_part, show_time, summarise_part, time_figure
from timeloom.pipeline import TimeloomError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.rl import evaluate
from timeloom.rl.cpe.data.horizon import default_horizon
from timeloom.rl.settings import TrainSettings

RELEASED_SECONDS = 43
"""The CPU time of a verdict on `TIMED` before `drl`, on the machine of docs/measurements."""
MOST_TIMES = 3


def case_file(bench: Bench, policy: str, split: str) -> Path:
    return bench.work / "verdicts" / split / f"{bench.log.name}-{policy}.json"


def policies_on(split: str) -> list[str]:
    """A trained model has seen part of the log, so it cannot be judged on all of it."""
    return [policy for policy in POLICIES if split == "eval" or policy != "trained"]


def run_case(bench: Bench, policy: str, split: str) -> dict:
    data, model, started = bench.dataset(), bench.argument(policy), time.process_time()
    report = evaluate(data, model, split=split)
    seconds, known = time.process_time() - started, bench.truth(policy, report["gamma"], report["horizon"])
    return {
        "log": bench.log.name,
        "family": bench.log.family,
        "part": bench.log.part,
        "policy": policy,
        "hides_state": bench.world.hides_state,
        "horizon": report["horizon"],
        "logged": known.logged,
        "difference": known.difference,
        "standard_error": known.standard_error,
        "bound": known.bound(bench.episodes(split)),
        **answers(report),
        "estimator": (report["headline"] or {}).get("estimator"),
        "parts": (report["difference"] or {}).get("parts"),
        "reasons": report["reasons"],
        "cpu_seconds": seconds,
    }


def run_log(bench: Bench, split: str) -> None:
    """A case that `evaluate` refuses is not stored, and counts as not run."""
    for policy in policies_on(split):
        try:
            case = remembered(case_file(bench, policy, split), partial(run_case, bench, policy, split))
            print(f"{bench.log.name} {policy}: {case['timeloom']['verdict']}", file=sys.stderr)
        except TimeloomError as error:
            print(f"{bench.log.name} {policy}: error: {error}", file=sys.stderr)


def build_inputs(bench: Bench) -> None:
    """The dataset, the model, and the truths at the discount and horizon that a report has by default."""
    horizon = default_horizon(Dataset.open(bench.dataset()), "eval", None).length
    for policy in POLICIES:
        bench.truth(policy, TrainSettings.model_fields["gamma"].default, horizon)
    print(f"{bench.log.name}: built", file=sys.stderr)


def timing_file(work: Path) -> Path:
    return work / "verdicts" / "timing.json"


def run_timing(work: Path) -> None:
    bench = Bench(TIMED, work)
    remembered(timing_file(work), lambda: run_case(bench, "trained", "eval")["cpu_seconds"])


def summarise(chosen: list[Bench], work: Path, split: str) -> dict:
    """Of the cases that the work folder holds. The targets are those of the last part that has any."""
    files = [case_file(bench, policy, split) for bench in chosen for policy in policies_on(split)]
    cases = [json.loads(file.read_text()) for file in files if file.exists()]
    parts = {name: summarise_part(own) for name in PARTS if (own := [c for c in cases if c["part"] == name])}
    timing = None
    if (file := timing_file(work)).exists():
        timing = time_figure(json.loads(file.read_text()), RELEASED_SECONDS, MOST_TIMES)
    is_met = 0 < len(cases) == len(files) and not [*parts.values()][-1]["missed"]
    return {
        "passed": is_met and (timing is None or timing["passed"]),
        "not_run": len(files) - len(cases),
        "cpu_minutes": sum(case["cpu_seconds"] for case in cases) / 60,
        "timing": timing,
        "parts": parts,
        "cases": cases,
    }


def show(summary: dict) -> None:
    for name, part in summary["parts"].items():
        show_part(name, part)
    count, minutes = len(summary["cases"]), summary["cpu_minutes"]
    print(f"\n{count} verdicts in {minutes:.1f} CPU minutes; {summary['not_run']} cases not run.")
    if timing := summary["timing"]:
        what = f"A verdict on {TIMED.rows:,} rows of {TIMED.features} features"
        show_time(what, timing, "that it took without drl, on the manual's machine")
