"""Stored states as a pandas DataFrame of the values that were logged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timeloom.pipeline.formats.feature import Feature
from timeloom.rl.cpe.data.discounting import Floats

_POWERS = np.array([float(10**power) for power in range(23)])
"""The powers of ten that float64 holds exactly."""


def state_frame(features: Sequence[Feature], state: NDArray[np.float32]) -> pd.DataFrame:
    """A column for each of the dense `features`: float64 or text, with NaN where a value is missing."""
    stored = state[:, : len(features)]
    numbers = _decimals(stored, np.array([each.offset for each in features]))
    frame = pd.DataFrame(numbers, columns=[each.name for each in features])
    for column, feature in enumerate(features):
        if feature.categories:
            frame[feature.name] = _texts(stored[:, column], feature)
    return frame


def logged_values(feature: Feature, stored: NDArray[np.float32]) -> NDArray[Any]:
    """Some values of one feature, as a column of `state_frame` has them."""
    if feature.categories:
        return np.asarray(_texts(stored, feature))
    return _decimals(stored, np.array([feature.offset]))


def _decimals(stored: NDArray[np.float32], offsets: Floats) -> Floats:
    """Each value as the short decimal that was stored so, if any. Else `price <= 0.3` would fail on 0.3."""
    exact = stored.astype(np.float64) + offsets
    with np.errstate(all="ignore"):
        leading = np.nan_to_num(np.floor(np.log10(np.abs(stored))), posinf=0, neginf=0).astype(np.int64)
        found = exact
        for digits in (7, 6):
            scale = _POWERS.take(digits - 1 - leading, mode="clip")
            rounded = np.rint(exact * scale) / scale
            found = np.where((rounded - offsets).astype(np.float32) == stored, rounded, found)
    return found


def _texts(codes: NDArray[np.float32], feature: Feature) -> "pd.Series[str]":
    """A simulated state may hold a number between two codes, which becomes the next category."""
    texts = sorted(feature.categories, key=feature.categories.__getitem__)
    places = np.searchsorted([feature.categories[text] for text in texts], codes).clip(max=len(texts) - 1)
    return pd.Series(np.array(texts, object)[places], dtype=object).where(~np.isnan(codes))
