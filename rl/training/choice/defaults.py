"""The algorithm that `train` takes where none is named, and the settings or the data leave no choice."""

import math
from collections.abc import Mapping
from typing import Any

from timeloom.pipeline.errors import listing
from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage.artifacts import read_manifest
from timeloom.rl.algorithms.registry import default_algorithm, is_boosted, resolve_settings
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.training.boosted import OF_GRADIENTS

SHARED = frozenset(
    {
        "gamma",
        "time_unit",
        "use_multi_steps",
        "reward_scale",
        "reward_boost",
        "policy",
        "seed",
        "device",
        "cuda_graphs",
        "bf16",
        "threads",
        "reader_threads",
        "memory_mb",
        "cpe",
        "keep",
        "log_every",
        "checkpoint_every",
        "cpe_every",
    }
)
"""The settings that say nothing about the kind of model, and so go to every candidate."""
_EPOCHS, _MOST_STEPS = 8, 200_000


def steps_for_size(algorithm: str, dataset: DatasetManifest) -> dict[str, Any]:
    """`steps` for a log that a network's own default would not get through several times. Else nothing."""
    own = resolve_settings({"algorithm": algorithm}, dataset.actions.kind)
    steps = min(math.ceil(_EPOCHS * dataset.splits["train"].rows / own.batch_size), _MOST_STEPS)
    return {"steps": steps} if steps > own.steps else {}


def without_trees_to_start_from(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings less a `warm_start` of trees, and less those that only shape the training that follows."""
    place = given.get("warm_start")
    if not (place and isinstance(place, str) and is_boosted(read_manifest(place, ModelManifest).algorithm)):
        return dict(given)
    ignored = [key for key in ("warm_start", *OF_GRADIENTS) if key in given]
    log.warning(
        "The model at warm_start holds trees, which are fitted afresh. Ignoring %s.", listing(ignored)
    )
    return {key: value for key, value in given.items() if key not in ignored}


def sole_default(dataset: DatasetManifest, given: Mapping[str, Any]) -> tuple[str, str] | None:
    """The algorithm, and why no other is tried. None if candidates are to be compared."""
    kind, slates = dataset.actions.kind, dataset.actions.slates
    if slates and dataset.splits["train"].longest_episode > 1 and "position_rewards" in slates.columns:
        return "slateq", "It is the default for slates that have a future and each position's reward."
    if kind not in ("discrete", "parametric"):
        return default_algorithm(given, kind), f"It is the default for {kind} actions."
    if given.get("constraints"):
        return "effect_trees", "It is the algorithm that keeps constraints."
    if (place := given.get("warm_start")) and isinstance(place, str):
        earlier = read_manifest(place, ModelManifest).algorithm
        return default_algorithm(given, kind, earlier), "Its networks go on from those of warm_start."
    if own := sorted(key for key in given.keys() - SHARED - {"algorithm"} if given[key] is not None):
        why = f"It takes the settings {listing(own)}. Without them, train compares several candidates."
        return default_algorithm(given, kind), why
    return None
