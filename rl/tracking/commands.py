"""One MLflow run for each command that a user calls. What that command calls in turn starts none."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from timeloom.pipeline.errors import DataError, TimeloomError, UsageError
from timeloom.pipeline.progress import log
from timeloom.pipeline.ranks import launched_rank
from timeloom.pipeline.redaction import remember_secrets
from timeloom.pipeline.storage.kinds import REPORT
from timeloom.pipeline.storage.location import Location
from timeloom.rl.tracking.record import RunRecord
from timeloom.rl.tracking.stages import add_stage

if TYPE_CHECKING:
    from timeloom.pipeline.formats.dataset import DatasetManifest
    from timeloom.rl.models.files import SavedModel
    from timeloom.rl.report.schema import Report
    from timeloom.rl.tracking.tracker import Tracker

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
Result = dict[str, Any]

URI = "MLFLOW_TRACKING_URI"
_NOT_INSTALLED = f"{URI} is set, but MLflow is not installed. Install Timeloom with its extra `mlflow`."
_NOT_SETTINGS = ("spark", "on_metrics", "overwrite", "resume", "config")
_FINDINGS = ("published", "alerts")
"""A result with one of these is complete, even where it comes with an error: a refusal, or an alert."""

_is_inside = ContextVar("is_inside", default=False)
_record: ContextVar[RunRecord | None] = ContextVar("record", default=None)


def tracked(
    command: str, *, only_with: str | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Log each call of a public function as one run, and add `tracking` to its result.

    `only_with` names a setting without which the call is not worth a run.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            is_wanted = not only_with or kwargs.get(only_with)
            if _is_inside.get() or not (is_wanted and os.environ.get(URI) and _is_first_process()):
                return function(*args, **kwargs)
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            given |= given.pop("settings", {})
            return _track(command, given, lambda: function(*args, **kwargs))

        return call

    return decorate


def untracked(work: Callable[[], T]) -> T:
    """Call `work` as a part of some other command, such as a trial in a worker of `tune`."""
    with _inside(None):
        return work()


def current_record() -> RunRecord | None:
    """That of the running command, if it is tracked."""
    return _record.get()


def record_settings(settings: Any) -> None:
    if record := current_record():
        with gathering("the settings"):
            record.add_settings(settings)


def record_stage(stage: str, result: Mapping[str, Any], output: Location | None, prefix: str = "") -> None:
    """Add a stage's result to the running command's record. That of a failed stage is passed over."""
    if (record := current_record()) and ("error" not in result or result.keys() & _FINDINGS):
        with gathering(stage):
            record.add_settings(add_stage(record, stage, result, output), prefix)


def record_unwritten_page(
    report: "Report", dataset: "DatasetManifest | None" = None, model: "SavedModel | None" = None
) -> None:
    """Add the page of a report that has no output folder."""
    if record := current_record():
        from timeloom.rl.report.evaluation import report_html

        with gathering("the report"):
            record.add_page(REPORT.files[0], report_html(report, dataset, model))


@contextmanager
def gathering(what: str) -> Iterator[None]:
    """A failure to put something in the record must not fail the command."""
    try:
        yield
    except Exception as error:
        log.warning("MLflow will lack some of %s: %s", what, error)


def check_registry(name: str | None, setting: str) -> None:
    """Refuse, before any work, a name to register under that could have no effect."""
    if name is None:
        return
    if not (isinstance(name, str) and name.strip()):
        raise UsageError(f"{setting} takes the name of a registered model")
    if not os.environ.get(URI):
        raise UsageError(f"{setting} registers the model in MLflow, so set {URI}, or leave it out")
    if not find_spec("mlflow"):
        raise UsageError(_NOT_INSTALLED)


def _track(command: str, given: dict[str, Any], work: Callable[[], Result]) -> Result:
    remember_secrets([os.environ[URI], given])
    if not (tracker := _open_tracker(command)):
        return untracked(work)
    record = RunRecord()

    def add(result: Result) -> None:
        if command != "run":  # It adds its stages as they end.
            output = given.get("output")
            record_stage(command, result, None if output is None else Location.of(output))

    with _inside(record):
        record_settings({key: given[key] for key in given.keys() - _NOT_SETTINGS})
        try:
            result = work()
        except TimeloomError as error:
            add(error.result | {"error": str(error)})
            is_finding = error.exit_status > DataError.exit_status  # A refusal or an alert is no failure.
            record.add_tags(error=error, exit_status=error.exit_status)
            found = tracker.finish(record, "FINISHED" if is_finding else "FAILED")
            error.result = error.result and error.result | {"tracking": found}
            raise
        except BaseException as error:
            record.add_tags(error=f"{type(error).__name__}: {error}")
            tracker.finish(record, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        add(result)
    return result | {"tracking": tracker.finish(record, "FINISHED")}


def _open_tracker(command: str) -> "Tracker | None":
    from timeloom.rl.tracking.tracker import Tracker

    try:
        return Tracker(os.environ[URI], command)
    except Exception as error:
        log.warning("Nothing is logged. %s", f"MLflow: {error}" if find_spec("mlflow") else _NOT_INSTALLED)
        return None


@contextmanager
def _inside(record: RunRecord | None) -> Iterator[None]:
    was_inside, outer = _is_inside.set(True), _record.set(record)
    try:
        yield
    finally:
        _is_inside.reset(was_inside)
        _record.reset(outer)


def _is_first_process() -> bool:
    """Of processes that train together, whether torchrun or the caller started them."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return bool(group.get_rank() == 0)
    return launched_rank()[0] == 0
