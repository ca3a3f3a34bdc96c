"""Makes trained trees keep their `constraints`, or refuses limits that cannot be met."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log, progress
from timeloom.rl.algorithms.effects.trees import EffectTrees
from timeloom.rl.models.budget import Budget, Frontier, FrontierPoint, KeptLimit, LoggedPoint
from timeloom.rl.models.model import Model
from timeloom.rl.training.budgets.costs import learn_costs
from timeloom.rl.training.budgets.limits import Limit
from timeloom.rl.training.budgets.search import ROUNDS, Point, Search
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
        search, chosen, kept = _searched(trials, limits, advance)
        if not chosen.is_within:
            raise _refusal(kept, search.limits, chosen, algorithm)
        frontier = []
        for cost in range(len(settings.constraints) if count else 0):
            frontier.append(_frontier(trials, search, chosen, cost, count))
            advance(count)
    prices = search.solver.prices(chosen.multipliers) / algorithm.reward_scale
    for key, price in zip(algorithm.cost_keys.values(), prices, strict=True):
        algorithm.tables.cost(key).price.fill_(price)
    _warn(kept, chosen)
    return Budget(constraints=kept, frontier=frontier)


def _searched(
    trials: Trials, limits: list[Limit], advance: Callable[[int], None]
) -> tuple[Search, Point, list[KeptLimit]]:
    """A limit that no policy would pass as a guardrail is kept by the estimate's own margin alone."""
    provable: dict[int, float | str] = {}
    while True:
        point = (search := Search(trials, limits, advance)).run()
        nearest = {
            place: limits[place].nearest(point.readings[place], float(point.slack[place]))
            for place in np.flatnonzero(point.excess > 0).tolist()
        }
        given_up = [at for at in nearest if limits[at].proves and point.readings[at].reported]
        if not given_up:
            break
        provable |= {place: nearest[place] for place in given_up}
        limits = [replace(each, proves=place not in provable) for place, each in enumerate(limits)]
    kept = [
        KeptLimit(
            metric=limit.metric,
            rule=limit.rule,
            limit=limit.limit,
            met=place not in nearest,
            value=reading.own.value,
            logged=reading.logged.value,
            margin=limit.margin(reading),
            price=point.multipliers[place],
            provable=limit.is_provable(reading),
            nearest=(provable | nearest).get(place),
        )
        for place, (limit, reading) in enumerate(zip(limits, point.readings, strict=True))
    ]
    return search, point, kept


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


def _warn(kept: list[KeptLimit], chosen: Point) -> None:
    for each in kept:
        if each.nearest is not None:
            log.warning(
                "The policy keeps constraints.%s.%s, but no report on the eval split can prove that: as a "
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
