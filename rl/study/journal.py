"""The results of finished tasks, a file each, kept until the study is published. A rerun starts from them."""

import json
from contextlib import suppress
from typing import Any

from timeloom.pipeline.storage import Location

Results = dict[str, dict[str, Any]]
"""By the id of the task."""


class Journal:
    """Only the study's own process writes it, so an executor needs no access to the output."""

    def __init__(self, output: Location) -> None:
        self._folder = output / "_finished_runs"

    def exists(self) -> bool:
        return self._folder.exists()

    def ids(self) -> set[str]:
        names = self._folder.files() if self.exists() else {}
        return {name.removesuffix(".json") for name in names if name.endswith(".json")}

    def read(self, ids: set[str]) -> Results:
        results = {}
        for name in ids:
            with suppress(ValueError):  # What a power cut left half-written is simply done again.
                results[name] = json.loads((self._folder / f"{name}.json").read())
        return results

    def write(self, results: Results) -> None:
        for name, result in results.items():
            (self._folder / f"{name}.json").write(json.dumps(result).encode())

    def remove(self) -> None:
        self._folder.remove()
