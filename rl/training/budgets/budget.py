"""Makes trained trees keep their `constraints`, or refuses limits that cannot be met."""

from dataclasses import replace

import numpy as np

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log, progress
from timeloom.rl.algorithms.effects.trees import EffectTrees
from timeloom.rl.models.budget import Budget, Frontier, FrontierPoint, KeptLimit, LoggedPoint
from timeloom.rl.models.model import Model
from timeloom.rl.training.budgets.costs import learn_costs
from timeloom.rl.training.budgets.limits import Limit, Reading
from timeloom.rl.training.budgets.search import ROUNDS, Point, Search
from timeloom.rl.training.budgets.solution import needless_loss, solve
from timeloom.rl.training.budgets.trials import REWARD, Trials
from timeloom.rl.training.sources.whole_log import WholeLog, read_whole_log


class UnmetConstraintsError(UsageError):
    """No policy keeps the limits. `result["constraints"]` has the `nearest` for each that is not `met`."""


def keep_constraints(model: Model, dataset: Dataset, whole: WholeLog | None) -> Budget | None:
    """Learn the costs that the model lacks, and set their prices. `whole` is the log, if it was just read."""
    algorithm = model.algorithm
    if not (isinstance(algorithm, EffectTrees) and (settings := algorithm.settings).constraints):
        return None
    learn_costs(algorithm, whole := whole or read_whole_log(dataset, algorithm))
    limits, count = Limit.all_of(settings.constraints, settings.constraint_margin), settings.frontier_points
    with (
        progress("Searching the prices", 1 + ROUNDS + count * len(settings.constraints)) as advance,
        np.errstate(all="ignore"),
    ):
        trials = Trials(dataset, algorithm, whole)
        found = solve(trials, limits, advance)
        search, chosen, kept = found.search, found.point, found.kept
        if not chosen.is_within:
            raise _refusal(kept, search.limits, chosen, algorithm)
        frontier = []
        for cost in range(len(settings.constraints) if count else 0):
            frontier.append(_frontier(trials, search, chosen, cost, count))
            advance(count)
        _warn(kept, chosen, needless_loss(trials, found))
    if found.policy != settings.policy:
        log.info("Many users are tied at the price, so a softmax serves a random part of them")
        model.settings = algorithm.settings
    for key, price in zip(algorithm.cost_keys.values(), found.prices / algorithm.reward_scale, strict=True):
        algorithm.tables.cost(key).price.fill_(price)
    return Budget(constraints=kept, frontier=frontier)


def _frontier(trials: Trials, search: Search, chosen: Point, cost: int, count: int) -> Frontier:
    """Along the cost's limit that binds, or else its first."""
    own = [place for place, each in enumerate(search.limits) if each.cost == cost]
    limit, solver = max(own, key=lambda place: chosen.multipliers[place]), search.solver
    others = search.sweep(chosen.multipliers, limit, count)
    others = [each for each in others if not np.array_equal(solver.levels(each), chosen.levels)]
    points: list[FrontierPoint] = []
    for multipliers in (chosen.multipliers, *others):
        reward, spent = trials(prices := solver.prices(multipliers), [REWARD, 1 + cost], guarded=False)
        value, error = reward.own.value, reward.difference.margin
        bounds = {"value": value, "lower": value - error, "upper": value + error}
        points.append(FrontierPoint(price=prices[cost], cost=spent.own.value, chosen=not points, **bounds))
    logged = LoggedPoint(cost=spent.logged.value, value=reward.logged.value)
    return Frontier(
        metric=search.limits[limit].metric, logged=logged, points=sorted(points, key=lambda x: x.cost)
    )


def _warn(kept: list[KeptLimit], chosen: Point, loss: Reading | None) -> None:
    if loss:
        log.warning(
            "The policy is expected to earn %.4g, and the logger, which keeps these limits, %.4g. The "
            "margins cost the gain: log more rows, loosen the limits, or lower constraint_margin.",
            *(loss.own.value, loss.logged.value),
        )
    for each in kept:
        if each.nearest is not None:
            log.warning(
                "The policy keeps constraints.%s.%s, but the eval split is too small to prove that: as a "
                "guardrail it may fail. The nearest limit that can be proved is %s.",
                *(each.metric, each.rule, _shown(each.nearest)),
            )
    doubts = {a.metric: (b.reported or b).doubt for a, b in zip(kept, chosen.readings, strict=True)}
    for metric, doubt in doubts.items():
        if doubt:
            log.warning("The estimate of %s is uncertain, and a guardrail on it may fail: %s", metric, doubt)


def _refusal(
    kept: list[KeptLimit], limits: list[Limit], point: Point, algorithm: EffectTrees
) -> UnmetConstraintsError:
    lines = [f"no policy that the log supports keeps {'all the' if kept[1:] else 'the'} constraints."]
    needs_margin = True
    for each, limit, reading in zip(kept, limits, point.readings, strict=True):
        if not each.met:
            needs_margin &= replace(limit, margin_factor=0).excess(reading) <= 0
            lines.append(
                f"  constraints.{each.metric}.{each.rule} is {_shown(each.limit)}, and the nearest that "
                f"can be met is {_shown(each.nearest)}: {each.metric} would be {each.value:.4g} (logged: "
                f"{each.logged:.4g}), and needs a margin of {each.margin:.2g}"
            )
    fixes = ["Loosen the limits"]
    fixes += ["lower constraint_margin, at the risk of exceeding them"] * bool(needs_margin)
    policy = algorithm.settings.policy
    fixes += ["explore less"] * (policy.epsilon > 0 or policy.kind == "softmax")
    message = "\n".join([*lines, f"{', or '.join(fixes)}."])
    return UnmetConstraintsError(message, {"constraints": [each.model_dump(mode="json") for each in kept]})


def _shown(limit: float | str | None) -> str:
    return f"{limit:g}" if isinstance(limit, float) else str(limit)
