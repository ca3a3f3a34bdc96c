"""Loads the manual's Airflow example with Airflow, and renders its command: make check-airflow."""

import os
import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

PAGE = Path(__file__).parents[1] / "docs/serve/loop.md"


def main() -> None:
    (source,) = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(AIRFLOW_HOME=home, AIRFLOW__CORE__LOAD_EXAMPLES="false")
        (folder := Path(home, "dags")).mkdir()
        (folder / "offers.py").write_text(source)
        import airflow
        from airflow.dag_processing.dagbag import DagBag
        from airflow.sdk.execution_time import macros

        bag = DagBag(folder)
        assert not bag.import_errors, bag.import_errors
        (task,) = bag.dags["offers"].tasks
        run = SimpleNamespace(run_after=datetime(2026, 4, 1, 4, tzinfo=UTC))
        task.render_template_fields({"dag_run": run, "macros": macros})
    assert task.bash_command.endswith(" --set loop.to_ds=2026-03-31"), task.bash_command
    print(f"Airflow {airflow.__version__} loads it, and on 2026-04-01 runs: {task.bash_command}")


if __name__ == "__main__":
    main()
