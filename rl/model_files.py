"""The model format: safetensors beside a JSON manifest."""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from timeloom.pipeline.artifacts import Draft, Manifest, content_id, read_manifest
from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.storage import Location, PathLike
from timeloom.rl.algorithms.registry import algorithm_class, resolve_settings
from timeloom.rl.model import Model
from timeloom.rl.settings import PolicySettings
from timeloom.rl.task import Task

_WEIGHTS = "weights"


class ModelManifest(Manifest, Task):
    kind: str = "model"
    format_version: int = 1
    model_id: str
    """A digest of the weights, the features and `policy`."""
    weights_id: str
    algorithm: str
    policy: PolicySettings
    gamma: float
    time_unit: float | None
    steps: int
    dataset_id: str | None
    """None if it learned in an environment."""
    config: dict[str, Any]


@dataclass(frozen=True)
class SavedModel:
    folder: Location
    manifest: ModelManifest
    model: Model
    """On the CPU, in evaluation mode."""

    @property
    def model_id(self) -> str:
        """Of the policy as it stands, also where its exploration was changed after training."""
        return _model_id(self.manifest.weights_id, self.model)


def publish_model(draft: Draft, model: Model, *, steps: int, dataset_id: str | None) -> ModelManifest:
    weights = model.networks.state_dict()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise model.diverged("some weights are not finite")
    content = tensor_bytes(weights)
    (draft.folder / f"{_WEIGHTS}.safetensors").write(content)
    settings, weights_id = model.settings, content_id(content)
    manifest = ModelManifest(
        **dict(model.task),
        model_id=_model_id(weights_id, model),
        weights_id=weights_id,
        algorithm=settings.algorithm,
        policy=settings.policy,
        gamma=settings.gamma,
        time_unit=settings.time_unit,
        steps=steps,
        dataset_id=dataset_id,
        config=settings.model_dump(mode="json", exclude={"policy", "warm_start"}),
    )
    return draft.publish(manifest)


def load_model(place: PathLike, algorithm: str | None = None) -> SavedModel:
    """A model of that `algorithm`; without one, any policy."""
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


def _model_id(weights_id: str, model: Model) -> str:
    inputs = model.task.model_dump(mode="json", include={"features", "actions"}, exclude_defaults=True)
    return content_id(weights_id, inputs, model.settings.policy.model_dump(exclude_defaults=True))
