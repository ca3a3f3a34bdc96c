"""The model format: safetensors beside a JSON manifest."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.formats.provenance import Exposure, Provenance
from timeloom.pipeline.storage.artifacts import Draft, Manifest, content_id, read_manifest
from timeloom.pipeline.storage.location import Location, PathLike
from timeloom.rl.algorithms.registry import algorithm_class, resolve_settings
from timeloom.rl.models.budget import Budget
from timeloom.rl.models.ids import design_id, first_format_id, model_id
from timeloom.rl.models.model import Model
from timeloom.rl.settings import PolicySettings
from timeloom.rl.task import Task

_WEIGHTS, _CHECKPOINT = "weights", "checkpoint"


class ModelManifest(Manifest, Task):
    kind: str = "model"
    format_version: int = 2
    model_id: str
    """A digest of the weights, the task, the settings and `policy`. It is recomputed when a model is
    loaded."""
    weights_id: str
    algorithm: str
    policy: PolicySettings
    gamma: float
    time_unit: float | None
    steps: int
    dataset_id: str | None
    """None if it learned in an environment."""
    config: dict[str, Any]
    budget: Budget | None = None
    """If it was trained with `constraints`."""


@dataclass(frozen=True)
class SavedModel:
    """A model that was loaded from its folder, with its manifest."""

    folder: Location
    manifest: ModelManifest
    model: Model
    """On the CPU, in evaluation mode."""

    @property
    def model_id(self) -> str:
        """The policy's id as it is now. It differs from the manifest's if exploration was changed."""
        manifest, policy = self.manifest, self.model.settings.policy
        if manifest.format_version == 1 and not self._is_edited:
            return first_format_id(manifest.weights_id, manifest, policy)
        return model_id(manifest.weights_id, self._design_id, policy)

    @cached_property
    def _design_id(self) -> str:
        """The digest of the task and settings. A manifest names the algorithm twice, and both count."""
        config = self.manifest.config
        stray = {} if config.get("algorithm") == self.manifest.algorithm else {"": self.manifest.algorithm}
        return design_id(self.manifest, config | stray)

    @cached_property
    def _is_edited(self) -> bool:
        """Whether the manifest differs from the copy of the task and the settings in the last checkpoint."""
        if not any(name.startswith(_CHECKPOINT) for name in self.manifest.files):
            return False
        file = stored_file(self.folder, self.manifest, _CHECKPOINT)
        try:
            record = json.loads(read_tensors(file.read(), file)["record.json"].numpy().tobytes())
            return design_id(Task(**record["task"]), record["config"]) != self._design_id
        except (KeyError, ValueError):
            raise DataError(f"the model is damaged: {file} is not a checkpoint. Copy it again.") from None

    @property
    def provenance(self) -> Provenance:
        """The data that the model learned from. Without a record of it, only the dataset's id is known."""
        if (recorded := self.manifest.provenance) is not None:
            return recorded
        return (Exposure(dataset_id=self.manifest.dataset_id),) if self.manifest.dataset_id else ()


def publish_model(
    draft: Draft, model: Model, *, steps: int, dataset_id: str | None, budget: Budget | None = None
) -> ModelManifest:
    weights = model.networks.state_dict()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise model.diverged("some weights are not finite")
    content = tensor_bytes(weights)
    (draft.folder / f"{_WEIGHTS}.safetensors").write(content)
    settings, weights_id = model.settings, content_id(content)
    config = settings.model_dump(mode="json", exclude={"policy", "warm_start"})
    manifest = ModelManifest(
        **dict(model.task),
        model_id=model_id(weights_id, design_id(model.task, config), settings.policy),
        weights_id=weights_id,
        algorithm=settings.algorithm,
        policy=settings.policy,
        gamma=settings.gamma,
        time_unit=settings.time_unit,
        steps=steps,
        dataset_id=dataset_id,
        config=config,
        budget=budget,
    )
    return draft.publish(manifest)


def load_model(place: PathLike, algorithm: str | None = None) -> SavedModel:
    """Load a model, and refuse it unless it is of this `algorithm` or, without one, a policy."""
    saved = load_any_model(place)
    if not (saved.manifest.algorithm == algorithm if algorithm else saved.model.algorithm.is_policy):
        wanted = f"one that was trained with --algorithm {algorithm}" if algorithm else "a policy"
        raise UsageError(f"{saved.folder} holds a {saved.manifest.algorithm} model, and this takes {wanted}")
    return saved


def load_any_model(place: PathLike) -> SavedModel:
    folder, manifest = Location.of(place), read_manifest(place, ModelManifest)
    file = stored_file(folder, manifest, _WEIGHTS)
    content = file.read()
    if content_id(content) != manifest.weights_id:
        raise DataError(f"the model is damaged: {file} is not the file that was saved. Copy it again.")
    task = Task(**{name: getattr(manifest, name) for name in Task.model_fields})
    try:
        known = algorithm_class(manifest.algorithm, task.actions.kind).settings_class.model_fields
        config = {key: value for key, value in manifest.config.items() if key in known}
        settings = resolve_settings(config | {"policy": manifest.policy}, task.actions.kind)
    except UsageError as error:
        raise DataError(f"this release cannot read the model at {folder}: {error}") from None
    with torch.random.fork_rng(devices=[]):
        model = Model(task, settings)
    try:
        model.networks.load_state_dict(read_tensors(content, file))
    except RuntimeError:
        raise DataError(f"the model is damaged: {file} does not fit the networks in its manifest") from None
    return SavedModel(folder, manifest, model.eval().requires_grad_(False))


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies)


def read_tensors(content: bytes, file: Location) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except SafetensorError as error:
        raise DataError(f"{file} is damaged: {error}") from None


def stored_file(folder: Location, manifest: ModelManifest, stem: str) -> Location:
    for name in manifest.files:
        if name.startswith(stem) and name.endswith(".safetensors"):
            return folder / name
    raise DataError(f"the model at {folder} is damaged: its manifest lists no {stem} file")
