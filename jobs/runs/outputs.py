"""Refuses, when a run starts, what a later stage would refuse to write."""

from timeloom.jobs.config.inputs import named_inputs
from timeloom.jobs.runs.config import RunConfig
from timeloom.jobs.runs.folders import RunFolders
from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.formats.joined import JoinedLogManifest
from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.storage.artifacts import Manifest, check_output
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.overlap import below, check_apart
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.monitoring.schema import Monitoring
from timeloom.rl.report.schema import Report
from timeloom.rl.training.run_directory.directory import check_model_output


def check_outputs(config: RunConfig, folders: RunFolders) -> None:
    model, makes_model = folders.model, not config.evaluate.model
    candidates: list[tuple[object, Location, type[Manifest]]] = [
        (True, folders.dataset, DatasetManifest),
        (makes_model, model, ModelManifest),
        (config.collect or config.timeline, folders.timeline, TimelineManifest),
        (config.has_stage("evaluate"), folders.report, Report),
        (config.join, folders.log, JoinedLogManifest),
        (config.has_stage("monitor"), folders.monitor, Monitoring),
    ]
    outputs = [(output, manifest) for is_written, output, manifest in candidates if is_written]
    given = config.model_dump(exclude_unset=True)
    baselines = named_inputs(given, ("baseline",))
    if makes_model and any(below(each, model) == () for each in baselines):
        raise UsageError(
            f"the baseline {model} is the model that this run replaces. Copy it elsewhere and give the copy, "
            "or give the run another output."
        )
    # The run's previous model may collect and be the warm start: it is read before it is replaced.
    inputs = [each for each in named_inputs(given) if below(each, model) != () or each == config.input]
    for output, manifest in outputs:
        check_apart(output, inputs, manifest.file_name)
        if manifest is ModelManifest:
            check_model_output(output, overwrite=True, resume=False)
        else:
            check_output(output, manifest, overwrite=True)
    if config.publish:
        check_apart(config.publish.output, named_inputs(given))
    if config.loop:
        tables = [config.input, *named_inputs(given.get("join"))]
        check_apart(config.releases, [*tables, *(output for output, _ in outputs)])
