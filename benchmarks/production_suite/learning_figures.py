"""The figures of learning. A log's record has its true reference values, and each learner's run in `runs`."""

from collections import Counter
from statistics import fmean

from production_suite.figures import ROUNDING, cell, is_outside, show_missed

PEERS = ("prototype", "reward_trees", "d3rlpy_cql", "d3rlpy_dqn")
LEARNERS = ("timeloom", *PEERS)
TARGETS = {
    "share_of_large": (0.7, float("inf")),
    "harmed": (0, 0.05),
    "published_of_large": (0.7, 1),
    "published_of_none": (0, 0.05),
}
MOST_BEHIND = 0.05
"""How far a family's mean share may be below the best peer's."""
LARGE, HARM = 0.1, 0.01
"""Shares of the logged value: a gain is large above the one, and a loss is harm above the other."""


def gain(log: dict, value: float) -> float:
    """Over the logger, as a share of the logged value."""
    relative = (value - log["logged"]) / abs(log["logged"])
    return relative if abs(relative) > ROUNDING else 0.0


def share(log: dict, learner: str) -> float | None:
    """Of the attainable gain. None if there is none, or the learner was not run."""
    attainable, run = gain(log, log["best"]), log["runs"].get(learner)
    return gain(log, run["value"]) / attainable if run and attainable > 0 else None


def figures(logs: list[dict], learner: str) -> dict:
    """Means are None without runs, and counts are so many of so many. Only Timeloom's runs meet the gate."""
    runs = [(log, log["runs"][learner]) for log in logs if learner in log["runs"]]
    gated = [(gain(log, run["value"]), run["published"]) for log, run in runs if "published" in run]
    losses = [
        gain(log, max(log["no_exploration"], log["best_constant"])) - gain(log, run["value"])
        for log, run in runs
    ]
    return {
        "share": _mean([share(log, learner) for log in logs]),
        "share_of_large": _mean([share(log, learner) for log in logs if gain(log, log["best"]) > LARGE]),
        "harmed": _count([loss > HARM for loss in losses]),
        "published_of_large": _count([published for true, published in gated if true > LARGE]),
        "published_of_none": _count([published for true, published in gated if true <= 0]),
        "published": _count([published for _, published in gated]),
        "cpu_seconds": _mean([run["cpu_seconds"] for _, run in runs]),
    }


def lead(logs: list[dict]) -> float | None:
    """Timeloom's mean share minus the best peer's. Each peer is compared on the logs that both have run."""
    pairs = ([(share(log, "timeloom"), share(log, peer)) for log in logs] for peer in PEERS)
    leads = [_mean([each[0] - each[1] for each in own if None not in each]) for own in pairs]
    return min((each for each in leads if each is not None), default=None)


def summarise_part(logs: list[dict]) -> dict:
    by_family = {}
    for log in logs:
        by_family.setdefault(log["family"], []).append(log)
    learners = {learner: figures(logs, learner) for learner in LEARNERS}
    families = {
        name: {
            "attainable": fmean(gain(log, log["best"]) for log in own),
            "lead": lead(own),
            "learners": {learner: figures(own, learner) for learner in LEARNERS},
        }
        for name, own in by_family.items()
    }
    missed = [name for name, limits in TARGETS.items() if is_outside(learners["timeloom"][name], *limits)]
    missed += [f"share in {name}" for name, found in families.items() if (found["lead"] or 0) < -MOST_BEHIND]
    runs = [(log, run) for log in logs for run in log["runs"].values()]
    return {
        "logs": len(logs),
        "missed": missed,
        "learners": learners,
        "families": families,
        "algorithms": dict(Counter(run["algorithm"] for _, run in runs if "algorithm" in run)),
        "simulation_error": max(run["standard_error"] / abs(log["logged"]) for log, run in runs),
    }


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _count(marks: list[bool]) -> list[int]:
    return [sum(marks), len(marks)]


def show_part(name: str, part: dict) -> None:
    def show_row(label: str, cells: list[str]) -> None:
        print(f"{label:20}" + "".join(f"{each:>14}" for each in cells))

    print(f"\nLearning, {name}: {part['logs']} logs")
    show_row("", list(LEARNERS))
    for figure in (*TARGETS, "published", "cpu_seconds"):
        found = [part["learners"][learner][figure] for learner in LEARNERS]
        show_row(figure, list(map(_percent if figure == "share_of_large" else cell, found)))
    print()
    show_row("share", [*LEARNERS, "lead", "attainable", "harmed", "published"])
    for family, found in part["families"].items():
        shares, ours = [found["learners"][each]["share"] for each in LEARNERS], found["learners"]["timeloom"]
        means = map(_percent, [*shares, found["lead"], found["attainable"]])
        show_row(family, [*means, cell(ours["harmed"]), cell(ours["published"])])
    if part["algorithms"]:
        print("Kept: " + ", ".join(f"{each} {count}" for each, count in part["algorithms"].items()) + ".")
    print(f"No true value's standard error is above {part['simulation_error']:.2%} of the logged value.")
    if part["algorithms"]:
        show_missed(part["missed"])


def _percent(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1%}"
