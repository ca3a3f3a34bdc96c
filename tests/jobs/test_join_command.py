"""`timeloom join`: its flags reach the function, and its summary accounts for the rows."""

import json

import pyarrow.parquet as pq

from timeloom.jobs.cli.main import execute


def test_the_command(spark, tmp_path, capsys):
    (tmp_path / "sends.csv").write_text("user,sent\n1,1772359200\n2,1772359200\n1,1772362800\n")
    (tmp_path / "orders.csv").write_text("buyer,ts,amount\n1,1772359260,5\n2,1772364600,7\n")
    flags = {"decisions": tmp_path / "sends.csv", "key": "user", "time": "sent", "output": tmp_path / "log"}
    flags |= {"outcomes": tmp_path / "orders.csv", "outcome-key": "buyer", "outcome-time": "ts"}
    flags |= {"value": "amount", "count": "orders", "window": "1h", "result": tmp_path / "result.json"}
    command = ["join", *(f"--{name}={value}" for name, value in flags.items())]

    assert execute(command) == 0

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [
        "3 decisions: 2 written, 1 immature",
        "2 outcomes: 1 credited, 1 without a decision",
        "Added amount, orders; complete until 2026-03-01T11:30:00Z",
    ]
    assert lines[lines.index("(the window ends)") + 1].startswith("up to 90m 1 50% #")
    log = pq.read_table(tmp_path / "log", columns=["user", "amount", "orders"]).sort_by("user")
    assert log.to_pydict() == {"user": ["1", "2"], "amount": [5, 0], "orders": [1, 0]}
    assert json.loads(flags["result"].read_text())["unmatched_outcomes"] == 1
    assert execute(command) == 2
    assert "--overwrite" in capsys.readouterr().err
