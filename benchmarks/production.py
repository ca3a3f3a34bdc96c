"""The verdict of `evaluate` and the default of `train`, on production-shaped logs with known truth.

With --work it resumes where it was stopped. In that folder, delete `verdicts` after changing `evaluate`, and
`learning/timeloom` after changing `train` or `evaluate`.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from production_suite import learning, verdicts
from production_suite.cases import FAMILIES, LEARNING_LOGS, LOGS, PARTS, Bench, Log
from production_suite.learning_figures import LEARNERS
from production_suite.network_peers import D3RLPY_PYTHON

from timeloom.pipeline.progress import log as progress_log


def measure_verdicts(pool: Executor, work: Path, options: argparse.Namespace) -> dict:
    chosen = _benches(LOGS, work, options)
    if options.only == "inputs":
        list(pool.map(verdicts.build_inputs, chosen))
    if not options.only:
        list(pool.map(partial(verdicts.run_log, split=options.split), chosen))
    if options.only == "timing" or (not options.only and len(chosen) == len(LOGS)):
        pool.submit(verdicts.run_timing, work).result()
    return verdicts.summarise(chosen, work, options.split)


def measure_learning(pool: Executor, work: Path, options: argparse.Namespace) -> dict:
    work /= "learning"  # Its logs are named as those of the verdicts, and have other sizes.
    chosen = _benches(LEARNING_LOGS, work, options)
    if options.only in (None, "inputs"):
        list(pool.map(learning.references, chosen))
    for learner in () if options.only else options.learner:
        list(pool.map(partial(learning.run_log, learner=learner), chosen))
    is_whole = not options.only and len(chosen) == len(LEARNING_LOGS) and "timeloom" in options.learner
    if options.only == "timing" or is_whole:
        pool.submit(learning.run_timing, work).result()
    return learning.summarise(chosen, work)


MEASURES = {"verdicts": (measure_verdicts, verdicts.show), "learning": (measure_learning, learning.show)}


def _benches(logs: tuple[Log, ...], work: Path, options: argparse.Namespace) -> list[Bench]:
    return [
        Bench(log, work)
        for log in logs
        if options.part in (log.part, "all")
        and log.family in options.family
        and (not options.seed or log.seed in options.seed)
    ]


def start_worker() -> None:
    torch.set_num_threads(1)
    progress_log.setLevel(logging.ERROR)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", type=Path, help="a folder in which to keep inputs and results")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--part", choices=(*PARTS, "all"), default="all")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--seed", nargs="+", type=int, choices=range(10), help="only the logs of these seeds")
    parser.add_argument("--split", choices=("eval", "all"), default="eval", help="verdicts: that of evaluate")
    learners = "learning: which to run, in this order. The figures are of all that --work holds"
    parser.add_argument("--learner", nargs="+", choices=LEARNERS, default=LEARNERS, help=learners)
    steps = "only build logs, models and truths; only check the time limits; or summarise what --work holds"
    parser.add_argument("--only", choices=("inputs", "timing", "summary"), help=steps)
    options = parser.parse_args()
    if options.only in ("inputs", "summary") and not options.work:
        parser.error(f"--only {options.only} needs --work")
    learns = "learning" in options.measure and not options.only
    if learns and any(name.startswith("d3rlpy") for name in options.learner) and not D3RLPY_PYTHON.exists():
        parser.error(
            f"there is no {D3RLPY_PYTHON}. Build it with `make .venv-d3rlpy/installed`, "
            "or leave d3rlpy out with --learner."
        )
    return options


def main() -> None:
    options = parse_options()
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(options.processes, get_context("spawn"), start_worker) as pool,
    ):
        work = options.work or Path(scratch)
        summaries = {name: MEASURES[name][0](pool, work, options) for name in options.measure}
    if options.only == "inputs":
        return
    passed = all(
        (each["timing"] if options.only == "timing" else each)["passed"] for each in summaries.values()
    )
    if options.json:
        print(json.dumps({"passed": passed, **summaries}))
    else:
        for name, summary in summaries.items():
            MEASURES[name][1](summary)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
