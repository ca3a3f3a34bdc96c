import pytest

from timeloom.pipeline import UsageError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.rl.algorithms.registry import resolve_settings
from timeloom.rl.tuning.records import Trial
from timeloom.rl.tuning.sampling import propose
from timeloom.rl.tuning.space import Space, nested


@pytest.fixture
def discrete(random_logs):
    return Dataset.open(random_logs["discrete"]).manifest


@pytest.mark.parametrize("kind", ["discrete", "parametric", "continuous", "slate"])
def test_the_default_space_gives_settings_that_train_takes(random_logs, kind):
    space, trials = Space.of(None, {}, Dataset.open(random_logs[kind]).manifest), []
    for number in range(24):
        trials.append(Trial(number=number, settings=propose(space, trials, 0)))
    assert trials[0].settings == {}
    taken = {resolve_settings(nested(each.settings), kind).algorithm for each in trials[1:]}
    assert taken == set(space.algorithms)
    assert len({str(each.settings) for each in trials}) == 24


def test_the_default_space_leaves_given_settings_alone(discrete):
    space = Space.of(None, {"learning_rate": 0.1, "network": {"hidden": [8]}, "logged_share": 0}, discrete)
    assert list(space.algorithms) == ["cql", "bcq"]
    assert set(space.algorithms["cql"]) == {"target_rate", "weight_decay", "cql_weight", "narrow_weight"}
    assert list(Space.of(None, {"algorithm": "qrdqn"}, discrete).algorithms) == ["qrdqn"]


def test_no_trial_repeats_the_default(discrete):
    assert Space.of(None, {}, discrete).at_defaults == ("effect_net", "cql", "bcq")
    assert Space.of(None, {"steps": 9}, discrete).at_defaults == ("effect_trees", "effect_net", "bcq")


def test_a_large_log_gets_eight_epochs(discrete):
    size = discrete.splits["train"].model_copy(update={"rows": 1_280_000})
    large = discrete.model_copy(update={"splits": discrete.splits | {"train": size}})
    assert Space.of(None, {}, large).described()["cql"]["steps"] == [80_000]  # In batches of 128.


def test_a_range_has_the_type_of_its_setting(discrete):
    given = {
        "caution": {"low": 0, "high": 2},
        "units": {"low": 4, "high": 9},
        "network": {"hidden": [[4], []]},
    }
    space = Space.of({"effect_net": given | {"steps": 7}}, {}, discrete)
    drawn = propose(space, [Trial(number=0, settings={})], 0)
    assert 0 < drawn["caution"] < 2
    assert drawn["caution"] != 1
    assert drawn["units"] in range(4, 10)
    assert (drawn["network.hidden"], drawn["steps"]) in (([4], 7), ([], 7))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "the space is empty"),
        ({"cqll": None}, 'Did you mean "cql"'),
        ({"learning_rate": {"low": 1, "high": 2}}, '"learning_rate" must be an algorithm'),
        ({"iql": None}, "iql takes continuous actions"),
        ({"reward": None}, "learns no policy"),
        ({"cql": {"cql_wieght": [1]}}, 'unknown setting "space.cql.cql_wieght". Did you mean "cql_weight"'),
        ({"cql": {"logged_share": {"low": 0, "high": 2}}}, "space.cql.logged_share.*less than or equal to 1"),
        ({"cql": {"steps": {"low": 1.5, "high": 9}}}, "space.cql.steps.*integer"),
        ({"cql": {"cql_weight": {"low": 2, "high": 1}}}, "low must be less than high"),
        ({"cql": {"cql_weight": {"low": 0, "high": 1, "log": True}}}, "must lie above 0"),
        ({"cql": {"cql_weight": {"low": 0}}}, '"space.cql.cql_weight.high" is required'),
        ({"cql": {"network.module": "s3://me:secret@bucket/x"}}, "holds a credential"),
        ({"cql": {"loss": []}}, "has no choices"),
        ({"cql": {"gamma": [0.5, 0.9]}}, "cannot be searched"),
    ],
)
def test_a_mistake_is_named(discrete, given, message):
    with pytest.raises(UsageError, match=message):
        Space.of(given, {}, discrete)
