"""The output folder of a search: what it may hold at the start, and the model that it holds in the end."""

from pydantic import ValidationError

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.storage.artifacts import check_output, drafting, read_manifest
from timeloom.pipeline.storage.kinds import TUNING_FINDINGS, TUNING_PAGE
from timeloom.pipeline.storage.location import Location
from timeloom.pipeline.storage.ownership import check_free, published_files, unfinished_files, visible_files
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.training.run_directory.checkpoints import RUN_DIRECTORY
from timeloom.rl.training.run_directory.directory import clear_run_directory
from timeloom.rl.tuning.archives import pack, stage
from timeloom.rl.tuning.html import tuning_page
from timeloom.rl.tuning.records import DEFAULT, Findings
from timeloom.rl.tuning.store import FOLDER, TrialStore


def open_search(output: Location, search_id: str, overwrite: bool, resume: bool) -> TrialStore:
    """Check the output, and take up the trials that it holds of this search."""
    if overwrite and resume:
        raise UsageError("--resume goes on with a search and --overwrite replaces it: choose one")
    store = TrialStore(output, search_id)
    own, same = store.files(), store.files(of_this_search=True)
    if len(own) > len(same) and not overwrite:
        raise UsageError(
            f"{output} holds an unfinished search with other data or settings. "
            "Give those again to go on with it, or start afresh with --overwrite."
        )
    has_model = (output / ModelManifest.file_name).exists()
    finished = _finished(output, search_id) if resume and has_model and not same else None
    check_output(output, ModelManifest, overwrite or bool(same or finished), own)
    files = visible_files(output)
    foreign = files.keys() - published_files(output) - unfinished_files(output, files) - set(own)
    check_free(output, [TUNING_FINDINGS, TUNING_PAGE, f"{FOLDER}/{search_id}"], foreign)
    store.clear(keep_this_search=True)
    store.load()
    for trial in finished.trials if finished else ():
        is_kept = finished is not None and trial.number == finished.best
        # Only the winner's model is left. The default's is needed too, so it is trained again.
        if is_kept or (trial.number != DEFAULT and trial.state != "failed"):
            store.add(trial.model_copy(update={"difference": None}), pack(output) if is_kept else b"")
    return store


def publish(output: Location, store: TrialStore, findings: Findings) -> None:
    with drafting(output, ModelManifest, overwrite=True) as draft:
        manifest = stage(store.model(findings.best), draft)
        (draft.folder / TUNING_FINDINGS).write(findings.model_dump_json(indent=1).encode())
        (draft.folder / TUNING_PAGE).write(tuning_page(findings))
        draft.publish(manifest)
    clear_run_directory(output / RUN_DIRECTORY)  # Or `train --resume` would go on with an older checkpoint.
    store.clear()


def _finished(output: Location, search_id: str) -> Findings:
    advice = "Replace it with --overwrite in place of --resume."
    if TUNING_FINDINGS not in read_manifest(output, ModelManifest).files:
        raise UsageError(f"the model at {output} does not come from a search. {advice}")
    try:
        findings = Findings.model_validate_json((output / TUNING_FINDINGS).read())
    except ValidationError:
        raise DataError(f"{output / TUNING_FINDINGS} is damaged. {advice}") from None
    if findings.search_id != search_id:
        raise UsageError(f"the search in {output} had other data or settings, or another release. {advice}")
    return findings
