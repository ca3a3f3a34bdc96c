"""The names that each kind of artifact takes in its folder. Every guard on an output derives from these."""

from typing import NamedTuple


class ArtifactKind(NamedTuple):
    """The names in an artifact's folder that are the same in every run. Those of data files are not."""

    manifest: str
    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


TIMELINE = ArtifactKind("_manifest.json")  # Spark, Arrow and pandas skip a name that starts with _.
PREDICTIONS = ArtifactKind("_predictions.json")
JOINED_LOG = ArtifactKind("_join.json")
DATASET = ArtifactKind("manifest.json", folders=("train", "select", "eval"))
_EVENTS = "tensorboard/events.out.tfevents.0.timeloom"
MODEL = ArtifactKind("manifest.json", ("metrics.jsonl", _EVENTS), ("_training", "tensorboard"))
TUNING_FINDINGS, TUNING_PAGE = "tuning.json", "tuning.html"
TUNED_MODEL = MODEL._replace(
    files=(*MODEL.files, TUNING_FINDINGS, TUNING_PAGE), folders=(*MODEL.folders, "_tuning")
)
REPORT = ArtifactKind("report.json", ("report.html",))
MONITORING = ArtifactKind("monitor.json", ("monitor.html",))
STUDY = ArtifactKind("manifest.json", ("summary.csv", "study.html"), ("results", "_finished_runs"))
RUN = ArtifactKind("run.json")
"""The output of `run`, which holds the artifacts in `RUN_FOLDERS`. Its record lists no files."""

RUN_FOLDERS = {"timeline": TIMELINE, "dataset": DATASET, "model": MODEL, "report": REPORT}
KINDS = {
    **RUN_FOLDERS,
    "study": STUDY,
    "table of predictions": PREDICTIONS,
    "joined log": JOINED_LOG,
    "monitoring report": MONITORING,
}
"""By the `kind` that the manifest states."""
MANIFESTS = frozenset(kind.manifest for kind in KINDS.values())
