"""What the policy at given prices would earn and cost."""

import math
from collections.abc import Sequence

import numpy as np

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.rl.algorithms.effects.trees import SHARE, EffectTrees
from timeloom.rl.boosting.bins import Floats
from timeloom.rl.settings import PolicySettings
from timeloom.rl.training.budgets.costs import PricedRows
from timeloom.rl.training.budgets.limits import Measured, Reading
from timeloom.rl.training.budgets.rehearsal import Rehearsal, Timeline
from timeloom.rl.training.sources.whole_log import WholeLog

REWARD = 0


class Trials:
    """Estimates on the train split. Outputs are the `REWARD`, and then the constrained costs in their order.

    No row judges effects that it shaped: `drl` scores the policy of the other folds' effects, and the small
    step from there to the policy of all folds is added to first order.
    """

    def __init__(self, dataset: Dataset, algorithm: EffectTrees, whole: WholeLog) -> None:
        assert whole.raw
        task, timeline = algorithm.task, Timeline.of(dataset, algorithm, whole)
        self.rows = PricedRows.of(algorithm, whole, timeline.weights(len(whole.steps)))
        self._actions: dict[int, int] = {}
        """The action of each output that is a share."""
        columns = [whole.raw.outcomes[:, 0]]
        for output, name in enumerate(algorithm.cost_keys, 1):
            if name in task.metrics:
                columns.append(whole.raw.outcomes[:, 1 + task.metrics.index(name)])
            else:
                self._actions[output] = task.actions.names.index(name.removeprefix(SHARE))
                columns.append(1.0 * (whole.steps.choices.taken == self._actions[output]))
        episodes, self._decisions = timeline.episodes, None
        if self._actions and (np.ptp(episodes.lengths) or algorithm.settings.time_unit):
            self._decisions = len(columns)  # The policy may change how many there are.
            columns.append(np.ones(len(whole.steps)))
        outcomes = np.column_stack(columns).astype(np.float64)
        self._rehearse = Rehearsal(dataset, algorithm, whole, timeline, outcomes, self.rows.logger)
        self._known: dict[tuple[bytes, int], Reading] = {}

    @property
    def policy(self) -> PolicySettings:
        return self.rows.algorithm.settings.policy

    def set_policy(self, policy: PolicySettings) -> None:
        """How the model turns its scores into choices, from now on."""
        self.rows.algorithm.settings = self.rows.algorithm.settings.model_copy(update={"policy": policy})

    def unit(self, output: int) -> float:
        """What a first-order total of 1 is in the output's readings."""
        return 1 / float(self.rows.weight.sum()) if output in self._actions else 1.0

    def __call__(self, prices: Floats, outputs: Sequence[int], guarded: bool = True) -> list[Reading]:
        """Unless `guarded`, new readings lack what a report would say."""
        key = self.policy.kind.encode() + (prices + 0.0).tobytes()
        if new := sorted({each for each in outputs if (key, each) not in self._known}):
            served, held_out = self.rows.policy(prices), self.rows.policy(prices, held_out=True)
            counts = [self._decisions] if self._decisions and self._actions.keys() & new else []
            metrics = set(new) - {REWARD, *self._actions} if guarded else set()
            found, steps = (
                self._rehearse(held_out, new + counts, metrics),
                self.rows.totals(served - held_out),
            )
            for output in new:
                reading = found[output].moved(steps[output])
                if output in self._actions:
                    own = logged = 1 / self.unit(output)
                    if counts:
                        own, logged = found[counts[0]].own.value, found[counts[0]].logged.value
                    reading = _as_share(reading, own, logged, served[:, self._actions[output]])
                self._known[key, output] = reading
        return [self._known[key, each] for each in outputs]


def _as_share(count: Reading, decisions: float, logged_decisions: float, chances: Floats) -> Reading:
    """From an action's count per episode. `chances` are its probabilities in the logged states."""
    value = float(np.clip(count.own.value / decisions, chances.min(), chances.max()))
    margin = count.own.margin / decisions if np.ptp(chances) else 0.0
    logged = Measured(*(each / logged_decisions for each in count.logged))
    return Reading(
        Measured(value, margin), Measured(value - logged.value, math.hypot(margin, logged.margin)), logged
    )
