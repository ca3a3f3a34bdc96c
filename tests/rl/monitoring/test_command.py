"""The command's output and exit status, and the statistics that `train` stores for it."""

import json

import numpy as np
import pytest

from timeloom import rl
from timeloom.jobs.cli.main import execute
from timeloom.pipeline import UsageError


def test_the_exit_status_says_whether_to_act_and_the_output_is_written_either_way(
    make_log, rule, tmp_path, capsys
):
    features, columns = rule.draw()
    broken = make_log(features | {"y": np.where(features["x"] > 0, np.nan, features["y"])}, columns)
    flags = ["monitor", "--model", str(rule.model), "--output", str(tmp_path / "out"), "--data"]

    assert execute([*flags, str(make_log(features, columns))]) == 0
    assert capsys.readouterr().out.endswith("No alert\n")
    assert execute([*flags, str(broken)]) == 2
    assert execute([*flags, str(broken), "--overwrite", "--result", str(tmp_path / "result.json")]) == 5
    assert "alert: y is missing in " in capsys.readouterr().out

    result, stored = (
        json.loads((tmp_path / name).read_text()) for name in ("result.json", "out/monitor.json")
    )
    assert result == stored | {"error": "monitoring raised 1 alert: drift", "exit_status": 5}
    assert list(stored["files"]) == ["monitor.html"]


def test_wrong_inputs_are_refused_with_their_cause(make_log, rule, tmp_path):
    data = make_log(*rule.draw(20))
    with pytest.raises(UsageError, match=r"is a file. Give the folder of the model"):
        rl.monitor(data, rule.model / "manifest.json")
    with pytest.raises(UsageError, match="Choose a place outside the input"):
        rl.monitor(data, rule.model, data, overwrite=True)
    with pytest.raises(UsageError, match="there is no report at"):
        rl.monitor(data, rule.model, tmp_path / "out", report=tmp_path / "none")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_log_too_small_to_tell_raises_no_alert(make_log, rule, rows):
    assert rl.monitor(make_log(*rule.draw(rows)), rule.model)["alerts"] == []


def test_train_stores_the_statistics(make_log, rule, tmp_path):
    features, columns = rule.draw(300)
    rl.train(make_log(features, columns), tmp_path, algorithm="bc", steps=1)
    result = rl.monitor(make_log(features | {"y": features["y"] + 1}, columns), tmp_path, served=False)
    assert (result["reference"], [each["feature"] for each in result["drift"]]) == ("model", ["y"])
