"""The finished trials of a search, kept in the output until its model is published."""

import re
from contextlib import suppress

from pydantic import ValidationError

from timeloom.pipeline.storage.artifacts import confirm_claim
from timeloom.pipeline.storage.kinds import TUNED_MODEL
from timeloom.pipeline.storage.location import Location, without_draft_suffix
from timeloom.rl.tuning.archives import is_whole
from timeloom.rl.tuning.records import DEFAULT, Trial
from timeloom.rl.tuning.winner import finalists

FOLDER = TUNED_MODEL.folders[-1]

_OWN_NAME = re.compile(r"[0-9a-f]{20}-\d+\.(json|zip)")


class TrialStore:
    """A record for each trial, and the models that can still win. Only the driver writes here."""

    def __init__(self, output: Location, search_id: str) -> None:
        self._folder, self._id = output / FOLDER, search_id
        self.trials: dict[int, Trial] = {}
        self._models: set[int] = set()

    def files(self, of_this_search: bool = False) -> list[str]:
        """By their paths in the output. A user's files in the same folder are not among them."""
        names = (name for name in self._folder.files() if _OWN_NAME.fullmatch(without_draft_suffix(name)))
        return [f"{FOLDER}/{name}" for name in names if name.startswith(self._id) or not of_this_search]

    def load(self) -> None:
        """Take up an interrupted search. Trials that failed, or whose files are damaged, will run again."""
        names = {name.removeprefix(f"{FOLDER}/") for name in self.files(of_this_search=True)}
        for name in (name for name in names if name.endswith(".json")):
            with suppress(ValidationError):
                trial = Trial.model_validate_json((self._folder / name).read())
                if f"{self._id}-{trial.number}.zip" in names:
                    if not is_whole(self.model(trial.number)):
                        continue
                    self._models.add(trial.number)
                elif trial.state == "failed" or (trial.number == DEFAULT and trial.state == "complete"):
                    continue
                self.trials[trial.number] = trial

    def add(self, trial: Trial, model: bytes) -> None:
        confirm_claim()
        self.trials[trial.number] = trial
        self._models |= {trial.number} if model else set()
        wanted = {DEFAULT, *(each.number for each in self.contenders())}
        if model and trial.number in wanted:
            self._file(trial.number, "zip").write(model)
        self._file(trial.number, "json").write(trial.model_dump_json().encode())
        for number in self._models - wanted:
            self._file(number, "zip").remove()
        self._models &= wanted

    def contenders(self) -> list[Trial]:
        """The finalists, best first."""
        return finalists(each for each in self.trials.values() if each.number in self._models)

    def model(self, number: int) -> bytes:
        return self._file(number, "zip").read()

    def clear(self, keep_this_search: bool = False) -> None:
        kept = set(self.files(of_this_search=True) if keep_this_search else ())
        for name in sorted(set(self.files()) - kept, key=lambda name: name.endswith(".zip")):
            (self._folder.parent / name).remove()  # Records first: one without its model could not win.
        self._folder.remove_if_empty()

    def _file(self, number: int, suffix: str) -> Location:
        return self._folder / f"{self._id}-{number}.{suffix}"
