"""The commands of docs/walkthrough.md run, and print what it shows. There, "..." stands for any text."""

import re
import shlex
from pathlib import Path

from timeloom.jobs.cli import execute

ROOT = Path(__file__).parents[1]
BRIEFLY = {"train": ["--steps", "50"], "evaluate": ["--set", "fit_steps=50"]}
"""How well a policy learns is for the benchmarks, so these commands only have to succeed."""


def commands():
    page = (ROOT / "docs" / "walkthrough.md").read_text().replace("\\\n", "")
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for part in block.split("$ timeloom ")[1:]:
            line, *shown = part.splitlines()
            yield shlex.split(line), shown


def test_the_walkthrough_is_true(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(ROOT / "data")
    for words, shown in commands():
        status = execute([*words, *BRIEFLY.get(words[0], [])])
        printed = "".join(capsys.readouterr())
        assert status == (3 if shown and shown[0].startswith("error") else 0), printed
        for line in () if words[0] in BRIEFLY else shown:
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
    assert Path("out/report/report.json").exists()
