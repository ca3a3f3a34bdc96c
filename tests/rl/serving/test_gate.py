import json
import zipfile

import pytest

from timeloom.jobs.cli.main import execute
from timeloom.pipeline import DataError, UsageError
from timeloom.pipeline.settings import parse_settings
from timeloom.rl import RefusedError, export, load_policy
from timeloom.rl.limits import Guardrail
from timeloom.rl.report.guardrails import check_guardrails


def interval(lower, upper, **more):
    return {"value": (lower + upper) / 2, "lower": lower, "upper": upper, **more}


def findings(logged, change):
    return {
        "estimates": {},
        "baseline": interval(*logged, estimator="logged"),
        "headline": change and interval(logged[0] + change[0], logged[1] + change[1], estimator="wdr"),
        "difference": change and interval(*change, baseline="logged"),
    }


METRICS = {
    "leave": findings((8, 12), (-1, 0.5)),
    "loss": findings((-3, -1), (-2, -1)),
    "rare": findings((1, 2), None),
}


@pytest.mark.parametrize(
    ("metric", "limit", "passed", "says"),
    [
        ("leave", {"max_rise": 0.5}, True, "may rise by at most 0.5, and it changes by -0.25"),
        ("leave", {"max_rise": 0.4}, False, "(95% interval -1 to 0.5)"),
        ("leave", {"max_rise": "7%"}, True, "allows 0.56"),
        ("leave", {"max_rise": "6%"}, False, "allows 0.48"),
        ("leave", {"max_fall": "1"}, True, "may fall by at most 1"),
        ("leave", {"max_fall": "12%"}, False, "allows 0.96"),
        ("leave", {"at_most": 12.5}, True, "it is 9.75"),
        ("leave", {"at_most": 12}, False, "must be at most 12, but"),
        ("leave", {"at_least": 7}, True, "must be at least 7, and"),
        ("leave", {"at_least": 8}, False, "7 to 12.5"),
        ("loss", {"max_rise": -0.5}, True, "changes by -1.5"),
        ("loss", {"max_rise": "50%"}, False, "not above 0"),
        ("rare", {"max_rise": 100}, False, "no estimate of it is reliable"),
        ("leaves", {"max_rise": 100}, False, 'Did you mean "leave"?'),
    ],
)
def test_a_guardrail_passes_only_if_its_bound_clears_the_limit(metric, limit, passed, says):
    [checked] = check_guardrails(METRICS, {metric: Guardrail(**limit)})
    assert checked["passed"] is passed
    assert says in checked["reason"]


@pytest.mark.parametrize(
    "limit", [{}, {"max_rise": "lots"}, {"max_rise": "nan"}, {"max_rise": True}, {"rise": 1}]
)
def test_a_guardrail_that_limits_nothing_is_a_mistake(limit):
    with pytest.raises(UsageError):
        parse_settings(Guardrail, limit)


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(algorithm="bc")


@pytest.fixture
def report(model, tmp_path):
    def write(**changes):
        fields = {"format_version": 1, "model_id": load_policy(model).model_id, "verdict": "better"}
        fields |= {"reasons": ["By wdr."], "metrics": METRICS, "guardrails": []}
        (tmp_path / "report.json").write_text(json.dumps(fields | changes))
        return tmp_path / "report.json"

    return write


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"verdict": "inconclusive"}, [], 'The verdict is "inconclusive", not "better".\n  By wdr.'),
        ({"model_id": "other"}, [], "of the model other, not of this model"),
        ({"model_id": None}, [], "of a score table"),
        ({"guardrails": [{"passed": False, "reason": "too much"}]}, [], "Guardrail: too much"),
        ({}, ["--set", "guardrails.leave.max_rise=1%"], "Guardrail: leave may rise by at most 1%, but"),
    ],
)
def test_a_refusal_exits_with_4_and_leaves_the_file(model, report, tmp_path, capsys, changes, flags, reason):
    file = tmp_path / "live" / "policy.onnx"
    file.parent.mkdir()
    file.write_bytes(b"as it was")
    command = ["export", "--model", model, "--output", file, "--require", report(**changes), "--overwrite"]

    assert execute([*map(str, command), *flags]) == 4

    assert reason in capsys.readouterr().err
    assert [each.read_bytes() for each in file.parent.iterdir()] == [b"as it was"]


def test_other_exploration_is_another_policy(model, make_model, report, tmp_path):
    same_weights = make_model(algorithm="bc", policy={"epsilon": 0.5})
    with pytest.raises(RefusedError, match="not of this model"):
        export(same_weights, tmp_path / "policy.onnx", require=report())


def test_a_cleared_model_replaces_the_file_in_one_step(model, report, tmp_path):
    file = tmp_path / "policy.pt2"
    file.write_bytes(b"old")
    settings = {"require": report().parent, "guardrails": {"leave": {"max_rise": "10%"}}, "sparse": True}
    with pytest.raises(UsageError, match="--overwrite"):
        export(model, file, **settings)

    with file.open("rb") as being_read:
        result = export(model, file, overwrite=True, **settings)
        assert being_read.read() == b"old"

    assert (result["bytes"], result["guardrails"][0]["passed"]) == (file.stat().st_size, True)
    with zipfile.ZipFile(file) as archive:
        assert [archive.read(name) for name in archive.namelist() if name.endswith("/form")] == [b"sparse"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_may_be_saved_as_windows_does(model, report, tmp_path, encoding):
    file = report(verdict="worse")
    file.write_text(file.read_text(), encoding)
    with pytest.raises(RefusedError, match='"worse"'):
        export(model, tmp_path / "policy.onnx", require=file)


def test_mistakes_are_not_refusals(model, report, tmp_path):
    file = tmp_path / "policy.onnx"
    with pytest.raises(UsageError, match=r"must end in \.onnx or \.pt2"):
        export(model, tmp_path / "policy.bin")
    with pytest.raises(UsageError, match="--require"):
        export(model, file, guardrails={"leave": {"max_rise": 1}})
    with pytest.raises(UsageError, match="there is no report"):
        export(model, file, require=tmp_path)
    with pytest.raises(DataError, match="format version 2"):
        export(model, file, require=report(format_version=2))
    with pytest.raises(DataError, match="not a report"):
        export(model, file, require=model / "manifest.json")
    with pytest.raises(DataError, match="not JSON"):
        export(model, file, require=next(model.glob("weights*")))
    assert not file.exists()
