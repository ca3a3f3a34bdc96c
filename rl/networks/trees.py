"""Boosted trees as look-up tables over binned features, in operations that ONNX has.

Raw features are only compared with stored float32 numbers, so every runtime finds the same leaves.
"""

from typing import Any

import torch
from torch import Tensor, nn

BINS = 64
MISSING = 0
"""The bin of a missing value, and of a category that has none of its own."""
LEAVES = 8
ANSWERS = 2 ** (LEAVES - 1)
"""The ways in which a tree's splits can be answered."""
CELLS_AT_ONCE = 2**17
"""Rows times trees whose look-ups fit the processor's cache."""


class Tables(nn.Module):
    """A module whose tensors take their shapes from the state that is loaded into it."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_take_shapes)  # type: ignore[no-untyped-call]


def _take_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, own in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if (stored := state.get(prefix + name)) is not None:
            own.data = own.new_empty(stored.shape)


def table(*shape: int) -> nn.Parameter:
    """Zeros that no optimizer moves. As a parameter, they are saved with the networks."""
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


class Binner(Tables):
    """From raw [..., all features] to the bins of those that are used, [..., features]."""

    def __init__(self) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.zeros(0, dtype=torch.int64))
        self.is_category = nn.Buffer(torch.zeros(0, dtype=torch.bool))
        self.starts = table(0, BINS - 1)

    def forward(self, raw: Tensor) -> list[Tensor]:
        """Each used feature's bins, [...]."""
        if not len(self.columns):
            return []
        values = raw.index_select(-1, self.columns)
        bins = (values[..., None] >= self.starts).sum(-1)
        first = torch.arange(len(self.columns), device=raw.device) * (BINS - 1)
        is_start = self.starts.flatten()[first + (bins - 1).clamp(min=0)] == values
        is_known = values.isfinite() & (is_start | ~self.is_category)
        return list(bins.where(is_known, MISSING).unbind(-1))


class Trees(Tables):
    """Sums of trees of at most `LEAVES` leaves.

    Each split of a tree has a bit. `answers[feature, bin, tree]` has the bits of the splits on that feature
    which send that bin left, so one look-up for each feature answers all splits of all trees.
    `leaves[tree, answers]` is the value of the leaf that they lead to.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.answers = nn.Buffer(torch.zeros(0, BINS, 1, dtype=torch.uint8))
        self.leaves = table(1, ANSWERS)
        self.members = table(1, outputs)
        """[trees, outputs] The factor by which the tree adds to each output."""

    def forward(self, bins: list[Tensor], like: Tensor) -> Tensor:
        """[..., outputs]. The features' bins broadcast to the shape of `like`."""
        trees = len(self.leaves)
        first = torch.arange(trees, device=like.device, dtype=torch.int32) * ANSWERS
        answers = self.answers.new_zeros(trees)
        for feature, column in enumerate(bins):  # Torch cannot load an export that unbinds an empty table.
            answers = answers | nn.functional.embedding(column, self.answers[feature])
        places = (answers.int() + first).expand(*like.shape, trees)
        return self.leaves.flatten().index_select(0, places.flatten()).view(places.shape) @ self.members


class Additive(Tables):
    """A constant plus a vector for each feature's bin."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.constant = table(outputs)
        self.by_bin = table(0, BINS, outputs)

    def forward(self, bins: list[Tensor], like: Tensor) -> Tensor:
        """[..., outputs], as in `Trees`."""
        total = self.constant.expand(*like.shape, -1)
        for feature, column in enumerate(bins):
            total = total + nn.functional.embedding(column, self.by_bin[feature])
        return total
