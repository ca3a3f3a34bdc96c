"""Each choice's effect on an outcome, by the R-learner (Nie and Wager 2021) for several choices."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from timeloom.rl.algorithms.effects.caution import FOLDS
from timeloom.rl.boosting.bins import Floats, Ints
from timeloom.rl.boosting.choices import Choices, Pairs
from timeloom.rl.boosting.experiment import Experiment
from timeloom.rl.boosting.forest import Forest
from timeloom.rl.boosting.linear import Basis
from timeloom.rl.boosting.regression import fit_regression, thinned
from timeloom.rl.boosting.shrinkage import Equations

_RIVALS = 3
"""Trees compare the taken choice with this many others at most, drawn at random."""
_SIGNIFICANCE = 0.05
_DOUBT = 0.5
"""The prior standard deviation of a factor in `calibrated`, around 1."""
_SHARED_RATE = 0.25
_TREES = {"learning_rate": 0.15, "num_leaves": 6, "extra_trees": True, "min_gain_to_split": 2.0}


@dataclass(frozen=True)
class SharedTrees:
    """One fold's trees that move all discrete actions at once, each by its `loading`."""

    fold: int
    forest: Forest
    loading: Floats


@dataclass(frozen=True)
class Effects:
    """Each fold's score for each choice. Only the differences within a row mean anything."""

    coefficients: Floats
    """[coefficients, folds] Of a `Basis`."""
    forests: list[Forest]
    scores: Floats
    """[rows, choices, folds] On the log's rows."""
    shared: tuple[SharedTrees, ...] = ()

    @classmethod
    def none(cls, choices: Choices, basis: Basis) -> "Effects":
        forests = [Forest.constant(choices.width, np.zeros(0))] * FOLDS
        return cls(
            np.zeros((len(basis.group), FOLDS)),
            forests,
            np.zeros((*choices.allowed.shape, FOLDS), np.float32),
        )

    def __add__(self, other: "Effects") -> "Effects":
        forests = [Forest.sum(pair) for pair in zip(self.forests, other.forests, strict=True)]
        scores, shared = self.scores + other.scores, self.shared + other.shared
        return Effects(self.coefficients + other.coefficients, forests, scores, shared)

    def times(self, factor: float) -> "Effects":
        forests = [forest.times(factor) for forest in self.forests]
        shared = tuple(replace(each, loading=each.loading * factor) for each in self.shared)
        return Effects(self.coefficients * factor, forests, self.scores * np.float32(factor), shared)


@dataclass(frozen=True)
class EffectRegression:
    """Minimises the sum of weight * (outcome - scale * contrast . f(state))^2 by linear terms, then trees.

    An outcome is given for all of the log's rows, less any guess of it that does not know the choice.
    """

    choices: Choices
    basis: Basis
    scale: Floats
    """[rows] What the effects are in proportion to."""
    experiment: Experiment
    fold: Ints
    seed: int
    threads: int
    tree_rows: int = 2**62
    """The trees learn from about this many of the experiment's rows at most."""

    def equations(self, outcome: Floats, without: int | None = None) -> Equations:
        """Those of the linear terms, on all folds but one."""
        outcome = outcome[self.experiment.rows]
        noise, weighted = self._noise(outcome), self.experiment.weight * outcome * (self._fold != without)
        gram = self._grams[np.arange(FOLDS) != without].sum(axis=0)
        moment = (weighted.astype(np.float32) @ self._design).astype(np.float64)
        return Equations(gram / noise, moment / noise, self.basis.group)

    def fit(self, outcomes: Floats, rounds: int) -> Effects:
        """Each fold learns its column of `outcomes` on the other folds, with trees while they help it."""
        coefficients = np.column_stack(
            [self.equations(own, fold).solve()[0] for fold, own in enumerate(outcomes.T)]
        )
        residuals = outcomes[self.experiment.rows] - self._design @ coefficients.astype(np.float32)
        scores, shared = np.zeros((*self.choices.allowed.shape, FOLDS), np.float32), []
        loading = self.basis.sharing(coefficients.mean(axis=1)).shared
        for fold in range(FOLDS if self.choices.candidates is None and loading.any() else 0):
            shared.append(self._shared_trees(residuals[:, fold], loading, fold, rounds))
            scores[..., fold] = shared[-1].forest(self.choices.state)[:, None] * loading
            rows = self.experiment.rows
            residuals[:, fold] -= self.scale[rows] * self._explained(scores[rows, :, fold])
        forests = [self._trees(own, fold, rounds) for fold, own in enumerate(residuals.T)]
        scores += np.stack([self.choices.scores(forest) for forest in forests], axis=-1)
        total = self._linear(coefficients).scores + scores * self.scale[:, None, None]
        return Effects(coefficients, forests, total, tuple(shared))

    def fit_if_significant(self, outcomes: Floats) -> Effects:
        """For noisy outcomes that seldom have an effect: only the linear terms that the whole log proves."""
        kept = self.equations(outcomes.mean(axis=1)).significant(_SIGNIFICANCE)
        coefficients = np.zeros((len(self.basis.group), FOLDS))
        for fold, own in enumerate(outcomes.T if len(kept) else []):
            coefficients[kept, fold], _ = self.equations(own, fold)[kept].solve()
        return self._linear(coefficients)

    def calibrated(self, effects: Effects, outcome: Floats) -> Effects:
        """A mix of `effects` and the logger's probability, by the factors that held-out rows bear out.

        Where the effects are mostly noise and the logger chooses well, this hands the decision back to it.
        """
        rows, weight = self.experiment.rows, self.experiment.weight
        explained = self._explained(effects.scores[rows, :, self._fold])
        design, left = np.column_stack([explained, self._design[:, -1]]), outcome[rows] - explained
        noise = self._noise(left)
        gram = design.T @ (weight[:, None] * design) / noise
        # Under the prior, being the favourite is worth about as much as a typical effect.
        reach = weight @ ((self._contrast * self.scale[rows, None]) ** 2).sum(axis=1) / noise
        prior = np.diag([1 / _DOUBT**2, (reach + 1e-9) / (gram[0, 0] + 1e-9)])
        change, lean = np.linalg.solve(gram + prior, weight * left @ design / noise)
        coefficients = np.zeros((len(self.basis.group), FOLDS))
        coefficients[-1] = lean
        return effects.times(max(1 + change, 0)) + self._linear(coefficients)

    def evidence(self, effects: Effects, outcome: Floats) -> float:
        """The z-score with which `effects` predict `outcome` on the rows that they never saw."""
        rows, weight = self.experiment.rows, self.experiment.weight
        terms = weight * self._explained(effects.scores[rows, :, self._fold]) * outcome[rows]
        return float(terms.sum() / (np.linalg.norm(terms) or 1))

    def slope(self, scores: Floats, outcome: Floats) -> float:
        """The factor on `scores`, [rows, choices], that best explains `outcome`."""
        rows, weight = self.experiment.rows, self.experiment.weight
        explained = self._explained(scores[rows])
        return float(weight * explained @ outcome[rows] / (weight @ explained**2 or 1))

    def _explained(self, scores: Floats) -> Floats:
        return np.asarray(np.einsum("rc,rc->r", self._contrast, scores), np.float64)

    def _linear(self, coefficients: Floats) -> Effects:
        none = Effects.none(self.choices, self.basis)
        if not coefficients.any():
            return none
        scores = self.basis.scores(coefficients) * self.scale[:, None, None]
        return Effects(coefficients, none.forests, scores)

    @cached_property
    def _fold(self) -> Ints:
        return self.fold[self.experiment.rows]

    @cached_property
    def _contrast(self) -> Floats:
        return np.asarray(self.choices.is_taken[self.experiment.rows] - self.experiment.shares, np.float32)

    @cached_property
    def _design(self) -> Floats:
        return self.basis.design(
            self.experiment.rows, self._contrast * self.scale[self.experiment.rows, None]
        )

    @cached_property
    def _grams(self) -> Floats:
        root = np.sqrt(self.experiment.weight, dtype=np.float32)[:, None]
        parts = (self._design[self._fold == each] * root[self._fold == each] for each in range(FOLDS))
        return np.stack([part.T @ part for part in parts]).astype(np.float64)

    @cached_property
    def _pairs(self) -> tuple[Ints, Floats, Pairs, Floats]:
        """The trees' rows among the experiment's, their weights, the choices to compare, and contrasts."""
        random = np.random.default_rng(self.seed)
        kept, weight = thinned(self.experiment.weight, self.tree_rows, random)
        rows, shares = self.experiment.rows[kept], self.experiment.shares[kept]
        own = self.choices[rows]
        if shares.shape[1] > _RIVALS + 1:
            lot = np.where(own.is_taken, 2, random.random(shares.shape)) * (shares > 0)
            shares = shares * (lot >= np.partition(lot, -_RIVALS - 1, axis=1)[:, [-_RIVALS - 1]])
            shares /= shares.sum(axis=1, keepdims=True)
        pairs = Pairs(own, shares > 0, self.threads)
        contrast = (own.is_taken - shares) * self.scale[rows, None]
        return kept, weight * len(kept) / (weight.sum() or 1), pairs, contrast[pairs.row, pairs.choice]

    def _noise(self, outcome: Floats) -> float:
        """The variance that makes weighted sums of the outcome as noisy as they are."""
        weight, size = self.experiment.weight, np.einsum("rc,rc->r", self._contrast, self._contrast)
        return max(float((weight * outcome) ** 2 @ size / (weight @ size or 1)), 1e-12)

    def _shared_trees(self, residual: Floats, loading: Floats, fold: int, rounds: int) -> SharedTrees:
        """Where all actions' effects are stronger or weaker than usual.

        Trees of each action would each approximate that in their own way, and so invent differences.
        """
        rows = self.experiment.rows
        pull = self.scale[rows] * (self._contrast @ loading)
        kept, weight = thinned(
            self.experiment.weight * pull**2, self.tree_rows, np.random.default_rng(self.seed)
        )
        forest = fit_regression(
            self.choices.state[rows[kept]],
            residual[kept] / pull[kept],
            weight,
            self._fold[kept] == fold,
            rounds=rounds,
            rate=_SHARED_RATE,
            smooth=True,
            seed=self.seed + fold,
            threads=self.threads,
        )
        return SharedTrees(fold, forest, loading)

    def _trees(self, residual: Floats, fold: int, rounds: int) -> Forest:
        kept, weight, pairs, contrast = self._pairs
        spread, row = np.sqrt(self._noise(residual)), pairs.row
        residual, checked = residual[kept] / spread, weight * (self._fold[kept] == fold)
        pull = ((weight - checked)[row] * contrast).astype(np.float32)
        hessian = (pull * contrast).astype(np.float32)

        def squared_error(scores: Floats) -> tuple[float, Floats, Floats]:
            error = np.bincount(row, contrast * scores, len(residual)) - residual
            return float(checked @ error**2), pull * error.astype(np.float32)[row], hessian

        own = {"lambda_l2": 20 * float(hessian.mean()) if len(row) else 0, "seed": self.seed + fold}
        return pairs.boost(squared_error, rounds, **_TREES | own).times(spread)
