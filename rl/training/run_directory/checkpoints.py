"""Reads and writes checkpoints. Each is one safetensors file, so any store replaces it atomically."""

from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from timeloom.pipeline.errors import DataError
from timeloom.pipeline.redaction import redact_settings
from timeloom.pipeline.storage.artifacts import Record, content_id, read_manifest
from timeloom.pipeline.storage.location import Location
from timeloom.rl.models.files import ModelManifest, read_tensors, stored_file, tensor_bytes
from timeloom.rl.task import Task
from timeloom.rl.training.run_directory.metrics import Entry
from timeloom.rl.training.update.learner import Learner

RUN_DIRECTORY = "_training"
"""The subfolder of a model's folder that holds the checkpoint and the curves until training ends."""
CHECKPOINT = "checkpoint.safetensors"

_FORMAT_VERSION = 1
_RECORD = "record.json"
_HEADER_BYTES = 2**22


class CheckpointRecord(Record):
    """The JSON part of a checkpoint: all that resuming needs beside the tensors."""

    format_version: int
    step: int
    source: str
    """The id of the dataset or the environment."""
    task: Task
    config: dict[str, Any]
    entries: list[Entry]
    digest: str
    is_candidate: bool = False
    """The finished model is to be compared with the default's other candidates."""


Checkpoint = tuple[CheckpointRecord, dict[str, Tensor]]


def write_checkpoint(
    folder: Location, learner: Learner, source: str, entries: list[Entry], is_candidate: bool = False
) -> None:
    tensors = learner.state()
    progress = CheckpointRecord(
        format_version=_FORMAT_VERSION,
        step=learner.step,
        source=source,
        task=learner.model.task,
        config=redact_settings(learner.model.settings.model_dump(mode="json", exclude={"warm_start"})),
        entries=entries,
        digest=content_id(tensor_bytes(tensors)),
        is_candidate=is_candidate,
    )
    record = torch.frombuffer(bytearray(progress.model_dump_json().encode()), dtype=torch.uint8)
    (folder / CHECKPOINT).write(tensor_bytes(tensors | {_RECORD: record}))


def is_checkpoint(file: Location) -> bool:
    """Whether Timeloom wrote this file, told from its safetensors header."""
    start = file.ask("read", lambda: file.fs.cat_file(file.path, 0, _HEADER_BYTES))
    return f'"{_RECORD}":{{"dtype":"U8"'.encode() in start


def latest_checkpoint(output: Location) -> Checkpoint | None:
    """The checkpoint of unfinished training in `output`, or else the last one of its finished model."""
    file = output / RUN_DIRECTORY / CHECKPOINT
    if not file.exists():
        if not (output / ModelManifest.file_name).exists():
            return None
        file = stored_file(output, read_manifest(output, ModelManifest), "checkpoint")
    tensors = read_tensors(file.read(), file)
    damaged = DataError(f"{file} is damaged. Train again with --overwrite in place of --resume.")
    try:
        progress = CheckpointRecord.model_validate_json(tensors.pop(_RECORD).numpy().tobytes())
    except (KeyError, ValidationError):
        raise damaged from None
    if progress.format_version > _FORMAT_VERSION:
        raise DataError(f"{file} has format version {progress.format_version}. Upgrade Timeloom.")
    if content_id(tensor_bytes(tensors)) != progress.digest:
        raise damaged
    return progress, tensors
