"""A `warm_start` under `constraints`, which takes over an earlier model's effects."""

from collections.abc import Mapping
from typing import Any

from timeloom.pipeline.errors import listing
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log
from timeloom.pipeline.storage.artifacts import read_manifest
from timeloom.pipeline.storage.location import Location
from timeloom.rl.algorithms.registry import is_boosted, resolve_settings
from timeloom.rl.models.files import ModelManifest
from timeloom.rl.settings import RESUMABLE
from timeloom.rl.training.run_directory.checkpoints import Checkpoint, latest_checkpoint

OF_PRICES = frozenset({"constraints", "constraint_margin", "frontier_points"})
"""The settings that may change without new effects. Unlike the `RESUMABLE`, they are in a model's id."""


def reused_effects(dataset: Dataset, given: Mapping[str, Any]) -> tuple[dict[str, Any], Checkpoint | None]:
    """The settings to train by, and the earlier trees as a checkpoint if they need no new fit.

    Their limits and their exploration are not taken over.
    """
    place = given.get("warm_start")
    if not (given.get("constraints") and place and isinstance(place, str)):
        return dict(given), None
    earlier, kind = read_manifest(place, ModelManifest), dataset.manifest.actions.kind
    own = resolve_settings({**given, "algorithm": given.get("algorithm") or "effect_trees"}, kind)
    if not is_boosted(earlier.algorithm):
        return dict(given), None
    rest = {key: value for key, value in given.items() if key not in ("warm_start", "keep")}
    config = {key: value for key, value in earlier.config.items() if key not in OF_PRICES}
    before, fixed = resolve_settings(config, earlier.actions.kind), rest.keys() - RESUMABLE - OF_PRICES
    if earlier.dataset_id != dataset.manifest.dataset_id:
        why = "learned from another dataset"
    elif changed := sorted(key for key in fixed if getattr(own, key) != getattr(before, key)):
        why = f"has another {listing(changed)}"
    elif config["constant"] is not None or not config["improvements"]:
        why = "holds no effects"
    elif (found := latest_checkpoint(Location.of(place))) and found[0].source == earlier.dataset_id:
        return rest, (found[0].model_copy(update={"config": config}), found[1])
    else:
        why = "is being trained again"
    log.warning("The model at warm_start %s, so the trees are fitted afresh", why)
    return rest, None
