"""The search itself, on a formula in place of training."""

import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution

from timeloom.pipeline import TimeloomError
from timeloom.pipeline.storage.location import Location
from timeloom.rl.tuning import search as searching
from timeloom.rl.tuning.sampling import importances
from timeloom.rl.tuning.space import Space
from timeloom.rl.tuning.store import TrialStore
from timeloom.rl.tuning.workers import local_pool

RANGES = {"idle": FloatDistribution(0, 1), "rate": FloatDistribution(1e-4, 1, log=True)}
SPACE = Space({"a": RANGES})


@pytest.fixture
def searched(tmp_path, monkeypatch):
    """The score peaks at a rate of 0.01. Above 0.5 a trial is lost."""
    bars_by_trial = {}

    def run_trial(_, trial, bars):
        bars_by_trial[trial.number], rate = bars, trial.settings.get("rate", 0.1)
        time.sleep(0.01 * (trial.number % 3 == 0))
        if rate > 0.5:
            raise MemoryError("too much")
        score = -abs(math.log10(rate) + 2)
        found = {"state": "complete", "score": score, "interim_scores": (score - 2, score - 1)}
        return json.dumps([trial.model_copy(update=found).model_dump_json(), ""])

    def run(name, space=SPACE, trials=30, workers=1):
        store = TrialStore(Location.of(tmp_path / name), "0" * 20)
        with ThreadPoolExecutor(workers) as pool:
            searching.search(
                None, space, store, pool.submit, trials=trials, workers=workers, seed=0, prune=True
            )
        return [store.trials[number] for number in sorted(store.trials)], bars_by_trial

    monkeypatch.setattr(searching, "run_trial", run_trial)
    return run


def test_it_closes_in_on_the_peak_and_names_the_setting_that_matters(searched):
    trials, _ = searched("one")
    late = [each.score for each in trials[18:] if each.score is not None]
    assert np.median(late) > -0.5  # Random draws have a median of -1.
    first, *others = importances(SPACE, trials)
    assert (first.algorithm, first.setting) == ("a", "rate")
    assert first.importance > 2 * sum(each.importance for each in others)


def test_workers_do_not_change_the_search(searched):
    assert searched("one", trials=14)[0] == searched("four", trials=14, workers=4)[0]


def test_the_bar_is_the_median_of_earlier_trials_and_a_lost_trial_is_recorded(searched):
    rates = CategoricalDistribution(["0.0001", "0.001", "0.01", "0.02", "0.05", "0.2", "0.3", "0.4", "0.9"])
    trials, bars = searched("one", Space({"a": {"rate": rates}}))
    assert len(trials) == 10  # The default, and each choice once.
    assert [(x.settings["rate"], x.error) for x in trials if x.state == "failed"] == [
        (0.9, "MemoryError: too much")
    ]
    median = np.median([each.score for each in trials[:6] if each.state == "complete"])
    assert bars[9] == pytest.approx((median - 2, median - 1))
    assert bars[4] == (None, None)


def test_a_dead_process_costs_only_its_own_job():
    with local_pool(2) as submit:
        dying, living = submit(partial(os._exit, 1)), submit(os.getpid)
        with pytest.raises(TimeloomError, match="its process died"):
            dying.result()
        assert int(living.result()) != os.getpid()
