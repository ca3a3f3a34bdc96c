import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.special import expit

from timeloom.pipeline import sample
from timeloom.pipeline.domains.offers import Offers


def episodes(folder, credit):
    sample("delayed", 900, folder / credit, credit=credit, seed=3)
    found = {}
    for row in pq.read_table(folder / credit).to_pylist(maps_as_pydicts="strict"):
        row["x"] = np.array([*row["state_features"].values(), *row["action"].values()])
        found.setdefault(row["mdp_id"], []).append(row)
    return [steps for steps in found.values() if steps[-1]["terminal"]]


def test_each_total_is_the_stated_sum_over_the_steps(tmp_path):
    linear = episodes(tmp_path, "linear")
    sums = [sum(step["x"] for step in steps) for steps in linear]
    w = np.linalg.lstsq(sums, [steps[-1]["reward"] for steps in linear])[0]
    assert w @ w == pytest.approx(48)
    assert np.std([step["x"] for steps in linear for step in steps]) == pytest.approx(2, rel=0.03)
    assert {len(steps) for steps in linear} == {1, 2, 3, 4, 5}
    rules = {
        "linear": lambda values, t: values[t],
        "binary": lambda values, t: expit(values[t]),
        "neighbour": lambda values, t: values.get(t - 1, 0) + values.get(t + 1, 0),
    }
    for credit, rule in rules.items():
        for steps in episodes(tmp_path / "again", credit):
            values = {t: w @ step["x"] for t, step in enumerate(steps)}
            earned = [rule(values, t) for t in values]
            paid = [0] * (len(steps) - 1) + [sum(earned)]
            assert [step["metrics"]["credit"] for step in steps] == pytest.approx(earned, abs=1e-9)
            assert [step["reward"] for step in steps] == pytest.approx(paid, abs=1e-9)


@pytest.mark.parametrize("delayed", [True, False])
def test_offers_earn_their_appeal_times_the_patience(delayed):
    env = Offers(steps=4, delayed=delayed)
    check_env(env, skip_render_check=True)
    seen, earned, outcomes = env.reset(seed=0)[0], [], []
    for action, patience in ((0, 1), (2, 0.5), (3, 0), (1, 1)):
        assert seen[4] == pytest.approx(sum(earned))
        earned.append(seen[action] * patience)
        seen, *outcome, _, _ = env.step(action)
        outcomes.append(outcome)
    paid, ended = zip(*outcomes, strict=True)
    assert paid == pytest.approx([0, 0, 0, sum(earned)] if delayed else earned)
    assert ended == (False, False, False, True)
    with pytest.raises(ValueError, match="from 0 to 3, not 4"):
        env.step(4)
