"""The results of finished tasks, a file each, kept until the study is published. A rerun starts from them."""

import json
from contextlib import suppress
from typing import Any

from timeloom.pipeline.storage import Location
from timeloom.rl.study.plan import Task

Results = dict[str, dict[str, Any]]
"""By the id of the task."""

_FOLDER = "_runs"


class Journal:
    def __init__(self, output: Location) -> None:
        self._folder = output / _FOLDER

    @property
    def url(self) -> str:
        """Its output folder, for a process that may have another working folder."""
        return (self._folder.path if self._folder.is_local else self._folder.url).removesuffix(f"/{_FOLDER}")

    def ids(self) -> set[str]:
        return {name.removesuffix(".json") for name in self._folder.files() if name.endswith(".json")}

    def exists(self) -> bool:
        return self._folder.exists()

    def read(self, ids: set[str]) -> Results:
        results = {}
        for name in ids:
            with suppress(ValueError):  # What a power cut left half-written is simply done again.
                results[name] = json.loads((self._folder / f"{name}.json").read())
        return results

    def write(self, name: str, content: str) -> None:
        (self._folder / f"{name}.json").write(content.encode())

    def remove(self) -> None:
        self._folder.remove()


def carry_out(output: str, tasks: list[Task]) -> str:
    """Do some tasks, in whichever process, and note each result at once. Returns them all, as JSON."""
    journal, results = Journal(Location.of(output)), {}
    for task in tasks:
        results[task.id] = task.work()
        journal.write(task.id, json.dumps(results[task.id]))
    return json.dumps(results)
