"""`train` under `constraints`, on production-shaped logs with known truth.

Each log is trained on once, and its further budgets only search prices. With --work it resumes where it was
stopped; delete `runs` there after changing `train`.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from cpe_suite.cases import remembered
from production_suite.cases import Bench, Log, model_policy
from production_suite.constrained import best_corner, constrained_optimum, totals

from timeloom.pipeline.formats.dataset import Dataset
from timeloom.pipeline.progress import log as progress_log
from timeloom.pipeline.worlds.process import Floats, draw_actions
from timeloom.pipeline.worlds.simulation import Users
from timeloom.rl import UnmetConstraintsError, evaluate, train
from timeloom.rl.cpe.data.horizon import default_horizon

GAMMA, ROWS = 0.99, 200_000
TOLERANCE, LEAST_WITHIN, LEAST_SHARE = 0.03, 0.95, 0.6
LOGS = {
    "held_out": [
        *(("fatigue", 1), ("coupons", 1), ("churn", 1), ("habit", 1), ("revenue", 1)),
        *(("fatigue", 3), ("coupons", 3), ("churn", 3), ("hidden_fatigue", 1), ("near_best", 1)),
    ],
    "development": [("fatigue", 0), ("coupons", 0), ("habit", 2), ("hidden_fatigue", 0), ("near_best", 0)],
}
BUDGETS = ("loose", "tight", "side_effect", "two_limits")
_EPSILON, _TRUTH_ROWS = 0.05, 100_000
_EVALUATION = {"explain": False}


@dataclass(frozen=True)
class Case:
    """One log with its budgets. They follow from the world, so that each binds the best policy."""

    bench: Bench

    @cached_property
    def steps(self) -> int:
        horizon = default_horizon(Dataset.open(self.bench.dataset()), "eval", None).length
        return min(filter(None, (self.bench.world.steps, horizon)))

    @cached_property
    def outcomes(self) -> dict[str, Floats]:
        """Each one's mean, [states, actions]. A share's counts its action."""
        world = self.bench.world
        found = {name: world.process.moments(name)[0] for name in world.process.outcomes}
        ones = np.ones(world.process.allowed.shape)
        each = np.eye(len(world.actions))
        shares = {f"share:{name}": ones * each[place] for place, name in enumerate(world.actions)}
        return found | shares | {"decisions": ones}

    def exact(self, table: Floats) -> dict[str, float]:
        return self._named(totals(self.bench.world.process, table, GAMMA, list(self.outcomes.values())))

    def simulated(self, model: Path) -> dict[str, float]:
        """A model's totals: the means of its outcomes, along episodes that it plays.

        The reward is the logger's plus the sum of the logger's advantages, which has far less noise.
        """
        world, random = self.bench.world, np.random.default_rng(0)
        policy, count = model_policy(world, model), _TRUTH_ROWS // self.steps
        users, visits = Users.arriving(world, count, random), np.zeros(world.process.allowed.shape)
        (q, v), value = world.process.values(world.logger.over(self.steps), GAMMA), self.logged["reward"]
        while len(users.ids) and users.step < self.steps:
            choices = world.probabilities(policy, users.frame(), users.state)
            np.add.at(visits, users.state, mass := GAMMA**users.step * choices / count)
            value += float((mass * (q[users.step] - v[users.step, :, None])[users.state]).sum())
            users = users.after(draw_actions(choices, random), random)[1]
        found = np.array([(visits * each).sum() for each in self.outcomes.values()])
        return self._named(found) | {"reward": value}

    def _named(self, found: Floats) -> dict[str, float]:
        named = dict(zip(self.outcomes, found.tolist(), strict=True))
        return {k: v / named["decisions"] if k.startswith("share:") else v for k, v in named.items()}

    @cached_property
    def logged(self) -> dict[str, float]:
        return self.exact(self.bench.world.logger.over(self.steps))

    def settings(self, budget: str) -> dict:
        best = self.exact(
            best_corner(self.bench.world.process, self.outcomes["reward"], GAMMA, self.steps, 0)
        )
        side = next(name for name in ("complaints", "unsubscribes", "discount", "messages") if name in best)
        action = max((f"share:{name}" for name in self.bench.world.actions[1:]), key=best.get)

        def at_most(name: str, share: float) -> dict:
            return {name: {"at_most": float(f"{share * best[name]:.3g}")}}

        if budget == "side_effect":  # It may rise by 5% at most, and less if the best policy's does not rise.
            rise = min(0.9 * best[side] / self.logged[side] - 1, 0.05)
            return {"constraints": {side: {"max_rise": f"{100 * rise:.0f}%"}}}
        if budget == "two_limits":
            return {"constraints": at_most("messages", 0.8) | at_most(action, 0.6)}
        if budget == "loose":
            return {"constraints": at_most("messages", 0.8), "policy": {"epsilon": _EPSILON}}
        return {"constraints": at_most("messages", 0.5)}

    def ceilings(self, constraints: dict) -> dict[str, float]:
        """The highest true value that each limit allows."""
        return {
            name: rule.get("at_most") or self.logged[name] * (1 + float(rule["max_rise"][:-1]) / 100)
            for name, rule in constraints.items()
        }

    def optimum(self, settings: dict) -> float | None:
        costs, bounds = [], []
        for name, ceiling in self.ceilings(settings["constraints"]).items():
            is_share = name.startswith("share:")
            costs.append(self.outcomes[name] - ceiling * is_share)
            bounds.append(0 if is_share else ceiling)
        epsilon = settings.get("policy", {}).get("epsilon", 0)
        return constrained_optimum(self.bench.world.process, costs, bounds, GAMMA, self.steps, epsilon)

    def file(self, budget: str, suffix: str = "") -> Path:
        return self.bench.work / "runs" / self.bench.log.name / f"{budget}{suffix}"

    def run(self, budget: str) -> dict:
        data, settings, started = self.bench.dataset(), self.settings(budget), time.process_time()
        earlier = [self.file(each) for each in BUDGETS if (self.file(each) / "manifest.json").exists()]
        reuse = {"warm_start": earlier[-1]} if earlier else {}
        known = {"log": self.bench.log.name, "budget": budget, "settings": settings, "reused": bool(reuse)}
        known |= {"optimum_gain": self.optimum(settings) / self.logged["reward"] - 1}
        try:
            result = train(data, self.file(budget), overwrite=True, frontier_points=0, **settings, **reuse)
        except UnmetConstraintsError as error:
            return known | {"refused": str(error), "gain": 0.0}
        seconds, true = time.process_time() - started, self.simulated(self.file(budget))
        return known | {
            "cpu_seconds": seconds,
            "gain": true["reward"] / self.logged["reward"] - 1,
            "used": {k: true[k] / v for k, v in self.ceilings(settings["constraints"]).items()},
            "constraints": [each | {"true": true[each["metric"]]} for each in result["constraints"]],
        }

    def guardrails(self, budget: str) -> list[dict]:
        """The limits on metrics, as a report on the eval split judges them."""
        given = self.settings(budget)["constraints"]
        limits = {name: rules for name, rules in given.items() if not name.startswith("share:")}
        report = evaluate(self.bench.dataset(), self.file(budget), guardrails=limits, **_EVALUATION)
        return report["guardrails"]


def measure(case: Case, budget: str, with_guardrails: bool) -> None:
    run = remembered(case.file(budget, ".json"), partial(case.run, budget))
    if with_guardrails and "refused" not in run:
        remembered(case.file(budget, ".guardrails.json"), partial(case.guardrails, budget))
    used = run.get("refused") or ", ".join(
        f"{name} at {x:.0%} of its limit" for name, x in run["used"].items()
    )
    print(f"{run['log']} {budget}: {run['gain']:+.1%} of {run['optimum_gain']:+.1%}; {used}", file=sys.stderr)


def measure_all(case: Case, budgets: list[str], with_guardrails: bool) -> None:
    torch.set_num_threads(1)
    progress_log.setLevel(logging.ERROR)
    for budget in budgets:
        measure(case, budget, with_guardrails)


def summarise(cases: list[Case]) -> dict:
    """A refused run gains nothing, and counts as not within its limits."""
    runs = []
    for case, budget in ((case, budget) for case in cases for budget in BUDGETS):
        if (file := case.file(budget, ".json")).exists():
            judged = case.file(budget, ".guardrails.json")
            guardrails = json.loads(judged.read_text()) if judged.exists() else None
            runs.append(json.loads(file.read_text()) | {"guardrails": guardrails})
    if not runs:
        return {"passed": False, "runs": []}
    within = sum("used" in run and max(run["used"].values()) <= 1 + TOLERANCE for run in runs)
    share = sum(run["gain"] for run in runs) / sum(run["optimum_gain"] for run in runs)
    passes = [all(each["passed"] for each in run["guardrails"]) for run in runs if run["guardrails"]]
    is_whole = len(runs) == len(cases) * len(BUDGETS)
    return {
        "passed": is_whole and within >= LEAST_WITHIN * len(runs) and share >= LEAST_SHARE,
        "within": within,
        "refused": sum("refused" in run for run in runs),
        "share_of_gain": share,
        "guardrails": {"judged": len(passes), "passed": sum(passes)},
        "runs": runs,
    }


def show(summary: dict) -> None:
    if count := len(summary["runs"]):
        print(f"True cost within {TOLERANCE:.0%} of its limit or below: {summary['within']} of {count} runs")
        print(f"Refused: {summary['refused']}")
        print(f"Mean gain over the constrained optimum's: {summary['share_of_gain']:.0%}")
        print("Passed as guardrails on eval: {passed} of {judged}".format(**summary["guardrails"]))
    print("passed" if summary["passed"] else "not passed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--work", type=Path, help="a folder in which to keep inputs and results")
    parser.add_argument("--part", choices=LOGS, default="held_out")
    parser.add_argument("--log", nargs="+", help="run only these, such as fatigue-1")
    parser.add_argument("--budget", nargs="*", choices=BUDGETS, default=BUDGETS, help="run only these")
    parser.add_argument(
        "--no-guardrails", action="store_true", help="skip evaluate, which takes half the time"
    )
    parser.add_argument("--workers", type=int, default=1, help="logs at once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        logs = (Log(family, seed, ROWS, with_metrics=True) for family, seed in LOGS[options.part])
        cases = [Case(Bench(log, options.work or Path(scratch))) for log in logs]
        chosen = [each for each in cases if not options.log or each.bench.log.name in options.log]
        with ProcessPoolExecutor(options.workers) as pool:
            work = partial(measure_all, budgets=options.budget, with_guardrails=not options.no_guardrails)
            list(pool.map(work, chosen))
        summary = summarise(cases)
    print(json.dumps(summary)) if options.json else show(summary)
    sys.exit(not summary["passed"])


if __name__ == "__main__":
    main()
