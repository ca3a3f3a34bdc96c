"""The exchange with MLflow: open a run when a command starts, and send its record when it ends."""

import math
import os
import re
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from timeloom.pipeline.progress import log
from timeloom.pipeline.redaction import redact, redact_url
from timeloom.rl.tracking.deadline import Attempt, Tick, environment_defaults
from timeloom.rl.tracking.record import Policy, RunRecord

EXPERIMENT = "timeloom"
TIMEOUT_VARIABLE = "TIMELOOM_TRACKING_TIMEOUT"
_TIMEOUT_SECONDS, _START_SECONDS = 10, 2
_SLOWEST_UPLOAD = 200_000
"""In bytes a second."""
_PARAMS_AT_ONCE, _POINTS_AT_ONCE = 100, 1000
_WHILE_SENDING = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # By default 7, which take four minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It prints the URI's password.
    "MLFLOW_UV_AUTO_DETECT": "false",  # It copies the working folder's project files into the model.
}


class Tracker:
    """One run. No failure of the tracker leaves this class: `finish` warns of it."""

    def __init__(self, uri: str, command: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # It reads this whenever it has an event.
        with environment_defaults({"MLFLOW_DISABLE_AGENT_HINT": "true"}):
            import mlflow

        self._uri, self._command, self._began = uri, command, int(1000 * time.time())
        self._parent = mlflow.active_run()
        self._found: dict[str, Any] = dict.fromkeys(("experiment_id", "run_id", "model_uri", "model_version"))
        # A local database is waited for: leaving it in the middle of a migration would break it.
        is_local = not re.match(r"(?!file|sqlite)[\w+.-]+://|databricks", uri)
        self._limit = None if is_local else _timeout()
        patience = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(math.ceil(self._limit or 0) + 1)}
        with environment_defaults(_WHILE_SENDING | patience):
            self._opening = Attempt(self._open)
            self._opening.is_done(None if is_local else _START_SECONDS)

    def finish(self, record: RunRecord, status: str) -> dict[str, Any]:
        """Send the record and end the run. Returns the ids, and the `error` if something is not logged."""
        with environment_defaults(_WHILE_SENDING):
            was_waiting = not self._opening.is_done(0)
            error = self._opening.wait(self._limit)
            # If the run could not be opened some time ago, the tracker may be back by now.
            if not (error and was_waiting):
                error = Attempt(lambda tick: self._send(record, status, tick)).wait(self._limit)
        if error is None:
            return self._found | {"error": None}
        reason = _reason(error)
        lost = "some of this command" if self._found["run_id"] else "this command"
        log.warning(
            "MLflow at %s did not log %s: %s. The command's own output is not affected.",
            *(redact_url(self._uri), lost, reason),
        )
        return self._found | {"error": reason}

    def _open(self, tick: Tick) -> None:
        from mlflow import MlflowClient

        tick(0)
        client = MlflowClient(self._uri)
        experiment = self._parent.info.experiment_id if self._parent else _experiment(client)
        tags = {"timeloom.command": self._command, "timeloom.version": version("timeloom")}
        tags |= {"mlflow.parentRunId": self._parent.info.run_id} if self._parent else {}
        tick(0)
        run = client.create_run(experiment, self._began, tags, self._command)
        tick(0)
        self._found |= {"experiment_id": experiment, "run_id": run.info.run_id}

    def _send(self, record: RunRecord, status: str, tick: Tick) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param, RunTag

        if not self._found["run_id"]:
            self._open(tick)
        client, run_id = MlflowClient(self._uri), self._found["run_id"]
        tags = [RunTag(*each) for each in record.tags.items()]
        params = [Param(*each) for each in record.params.items()]
        points = [Metric(*each) for each in record.points]

        def send_figures() -> None:
            batches: list[dict[str, Any]] = [{"tags": tags}]
            batches += [{"params": each} for each in _chunks(params, _PARAMS_AT_ONCE)]
            for batch in (*batches, *({"metrics": each} for each in _chunks(points, _POINTS_AT_ONCE))):
                tick(0)
                client.log_batch(run_id, synchronous=True, **batch)

        def send_files() -> None:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in record.files.items():
                    (file := Path(folder, name)).write_bytes(content)
                    tick(len(content) / _SLOWEST_UPLOAD)
                    client.log_artifact(run_id, str(file))

        def send_policy() -> None:
            if record.policy:
                self._log_policy(client, record.policy, tick)

        errors = []
        for send in (send_figures, send_files, send_policy):  # One that is refused does not cost the others.
            try:
                send()
            except Exception as error:
                errors.append(error)
        tick(0)
        client.set_terminated(run_id, status)
        if errors:
            raise errors[0]

    def _log_policy(self, client: Any, policy: Policy, tick: Tick) -> None:
        from mlflow.entities import LoggedModelOutput
        from mlflow.models import Model

        run_id, tags = self._found["run_id"], {"model_id": policy.model_id}
        tick(0)
        logged = client.create_logged_model(self._found["experiment_id"], "policy", run_id, tags)
        ids = {"model_uuid": logged.model_id, "model_id": logged.model_id, "run_id": run_id}
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            tick(math.inf)  # No request is made meanwhile.
            policy.save(folder, Model(logged.artifact_location, **ids))
            tick(sum(file.stat().st_size for file in folder.rglob("*")) / _SLOWEST_UPLOAD)
            client.log_model_artifacts(logged.model_id, str(folder))
        tick(0)
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        client.finalize_logged_model(logged.model_id, "READY")
        self._found["model_uri"] = uri = f"models:/{logged.model_id}"
        if name := policy.register_as:
            tick(0)
            self._found["model_version"] = _registered(client, name, uri, run_id, tags, tick)


def _experiment(client: Any) -> str:
    """The one that MLflow's own variables name, which `mlflow.set_experiment` sets too."""
    from mlflow.exceptions import MlflowException

    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
    if not (found := client.get_experiment_by_name(name)):
        try:
            return str(client.create_experiment(name))
        except MlflowException:
            if not (found := client.get_experiment_by_name(name)):  # Another command may have come first.
                raise
    return str(found.experiment_id)


def _registered(client: Any, name: str, uri: str, run_id: str, tags: dict[str, str], tick: Tick) -> str:
    """The policy's version. A retry that publishes the latest version again adds none."""
    from mlflow.exceptions import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if "ALREADY_EXISTS" not in error.error_code:
            raise
        versions = client.get_registered_model(name).latest_versions or []
        latest = max(versions, key=lambda each: int(each.version), default=None)
        if latest and latest.tags.items() >= tags.items():
            return str(latest.version)
    tick(0)
    model_id = uri.removeprefix("models:/")
    created = client.create_model_version(name, uri, run_id, tags, await_creation_for=0, model_id=model_id)
    return str(created.version)


def _chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, str(_TIMEOUT_SECONDS))
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        log.warning("%s takes a number of seconds, so it is %s", TIMEOUT_VARIABLE, _TIMEOUT_SECONDS)
        return _TIMEOUT_SECONDS
    return float(text)


def _reason(error: BaseException) -> str:
    """The operating system's reason, such as a refused connection, or else MLflow's own first line."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.strerror:
            return str(cause.strerror).lower()
        cause = cause.__cause__ or cause.__context__
    return redact(str(error) or type(error).__name__).partition("\n")[0][:300].rstrip(".")
