"""The search: proposes trials, hands them to workers, and records them as they finish."""

import statistics
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.progress import log, progress
from timeloom.rl.tuning.records import Trial
from timeloom.rl.tuning.sampling import propose
from timeloom.rl.tuning.space import Space
from timeloom.rl.tuning.store import TrialStore
from timeloom.rl.tuning.trial import STOPS, Problem, failed, read_outcome, run_trial
from timeloom.rl.tuning.workers import USUAL_WORKERS, Submit

_FEWEST_FOR_A_BAR = 3


def search(
    problem: Problem,
    space: Space,
    store: TrialStore,
    submit: Submit,
    *,
    trials: int,
    workers: int,
    seed: int,
    prune: bool,
) -> None:
    """Run the trials that `store` lacks.

    A trial knows the results of all but the last few before it, whether or not those have finished. So
    neither timing, nor an interruption, nor the number of workers up to `USUAL_WORKERS` changes the search.
    """
    lag, running = max(workers, USUAL_WORKERS), dict[Future[str], Trial]()
    total, started = max([trials, *(number + 1 for number in store.trials)]), list[Trial]()

    def collect() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            trial, model = _outcome(running.pop(future), future)
            store.add(trial, model)
            (log.warning if trial.error else log.info)("%s", _line(trial))
            advance(1)

    with progress("Tuning", total - len(store.trials)) as advance:
        for number in range(total):
            if (trial := store.trials.get(number)) is None:
                seen = max(0, number - lag + 1)
                while len(running) >= workers or any(each.number < seen for each in running.values()):
                    collect()
                known = [store.trials[each] for each in range(seen)]
                if (values := propose(space, known + started[seen:], seed)) is None:
                    log.info("The space holds no further combination, so the search ends")
                    break
                trial = Trial(number=number, settings=values, algorithm=values.get("algorithm"))
                running[submit(partial(run_trial, problem, trial, _bars(known) if prune else ()))] = trial
            started.append(Trial(number=number, settings=trial.settings))
        while running:
            collect()


def _bars(known: Sequence[Trial]) -> tuple[float | None, ...]:
    """At each stop, the median score of the trials that came so far, if they are enough."""
    reached = [
        [score for each in known for score in each.interim_scores[stop : stop + 1] if score is not None]
        for stop in range(len(STOPS))
    ]
    return tuple(statistics.median(each) if len(each) >= _FEWEST_FOR_A_BAR else None for each in reached)


def _outcome(trial: Trial, future: Future[str]) -> tuple[Trial, bytes]:
    try:
        return read_outcome(future.result())
    except (UsageError, DataError):
        raise
    except Exception as error:  # Its process or its task was lost.
        return failed(trial, error), b""


def _line(trial: Trial) -> str:
    name = f"Trial {trial.number} ({trial.algorithm if trial.settings else 'the default'})"
    if trial.error:
        return f"{name} is {trial.state}: {trial.error}".replace("is failed", "failed", 1)
    score = "no score" if trial.score is None else f"a score of {trial.score:.4g}"
    return f"{name} is {trial.state}, with {score}"
