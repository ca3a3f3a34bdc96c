"""The figures of the verdicts, from the records of their cases, and what those of learning share."""

import math

import numpy as np

METHODS = ("timeloom", "plain_fqe", "wdr")
TARGETS = {
    "wrong": (0, 0.01),
    "false_verdicts": (0, 0.05),
    "coverage": (0.93, 1),
    "median_width": (0, 1.5),
    "within_twice": (0.9, 1),
    "large_decided": (0.8, 1),
}
FAMILY_COVERAGE = 0.88
LARGE = 3
"""A true difference is large above this many times the bound."""
ROUNDING = 1e-9
"""A difference below this share of the logged value is none."""


def answers(report: dict) -> dict:
    """Each method's verdict, and its interval for the difference, which may be None."""
    found = {"timeloom": {"verdict": report["verdict"], "interval": _interval(report["difference"])}}
    for method, name in (("plain_fqe", "dm"), ("wdr", "wdr")):
        interval = _interval(report["estimates"].get(name, {}).get("sampled_difference"))
        lower, upper = interval or (0, 0)
        verdict = "better" if lower > 0 else "worse" if upper < 0 else "inconclusive"
        found[method] = {"verdict": verdict, "interval": interval}
    return found


def _interval(difference: dict | None) -> list[float] | None:
    ends = [difference["lower"], difference["upper"]] if difference else [None]
    return None if None in ends else ends


def grade(case: dict, method: str) -> dict[str, bool | float | None]:
    """None where a figure does not count the case.

    A case without an interval is left out of the coverage, and is infinitely wide. Widths leave out the
    worlds that hide state, and the logger itself, whose bound is 0.
    """
    slack, bound, interval = ROUNDING * abs(case["logged"]), case["bound"], case[method]["interval"]
    gain = case["difference"] if abs(case["difference"]) > slack else 0
    direction = {"better": 1, "worse": -1, "inconclusive": 0}[case[method]["verdict"]]
    width = None
    if not case["hides_state"] and 0 < bound < math.inf:
        width = (interval[1] - interval[0]) / 2 / bound if interval else math.inf
    return {
        "wrong": direction * gain < 0,
        "false_verdicts": None if gain else direction != 0,
        "coverage": interval and interval[0] - slack <= gain <= interval[1] + slack,
        "width": width,
        "within_twice": None if width is None else width <= 2,
        "large_decided": direction * gain > 0 if abs(gain) > LARGE * bound else None,
        "no_interval": interval is None,
    }


def figures(cases: list[dict], method: str) -> dict:
    """Each as so many of so many. The median width is None without cases, and "inf" without intervals."""
    grades = [grade(case, method) for case in cases]
    counted = {name: [each[name] for each in grades if each[name] is not None] for name in grades[0]}
    widths = counted.pop("width")
    median = float(np.median(widths)) if widths else None
    shares = {name: [int(sum(marks)), len(marks)] for name, marks in counted.items()}
    return shares | {"median_width": "inf" if median == math.inf else median}


def summarise_part(cases: list[dict]) -> dict:
    by_family = {}
    for case in cases:
        by_family.setdefault(case["family"], []).append(case)
    methods = {method: figures(cases, method) for method in METHODS}
    families = {name: {method: figures(own, method) for method in METHODS} for name, own in by_family.items()}
    missed = [name for name, limits in TARGETS.items() if is_outside(methods["timeloom"][name], *limits)]
    missed += [
        f"coverage in {name}"
        for name, found in families.items()
        if is_outside(found["timeloom"]["coverage"], FAMILY_COVERAGE, 1)
    ]
    return {"cases": len(cases), "missed": missed, "methods": methods, "families": families}


def is_outside(figure: list[int] | float | str | None, low: float, high: float) -> bool:
    if isinstance(figure, list):
        figure = figure[0] / figure[1] if figure[1] else None
    return figure is not None and not low <= float(figure) <= high


def show_part(name: str, part: dict) -> None:
    columns = (*TARGETS, "no_interval")
    print(f"\n{name}: {part['cases']} cases\n{'':26}" + "".join(f"{column:>17}" for column in columns))
    for family, methods in ({"all": part["methods"]} | part["families"]).items():
        for method, found in methods.items():
            label = family if method == METHODS[0] else ""
            print(f"{label:16}{method:10}" + "".join(f"{cell(found[column]):>17}" for column in columns))
    show_missed(part["missed"])


def show_missed(missed: list[str]) -> None:
    print(f"Targets MISSED: {', '.join(missed)}." if missed else "Targets met.")


def cell(figure: list[int] | float | str | None) -> str:
    if isinstance(figure, list):
        return f"{figure[0]}/{figure[1]} ({figure[0] / figure[1]:.0%})" if figure[1] else "-"
    return "-" if figure is None else f"{float(figure):.2f}"


def time_figure(seconds: float, before: float, most: float) -> dict:
    """A CPU time that may be at `most` so many times another."""
    times = seconds / before
    return {"seconds": seconds, "before": before, "times": times, "most": most, "passed": times <= most}


def show_time(what: str, timing: dict, yardstick: str) -> None:
    seconds, before, times, most = (timing[name] for name in ("seconds", "before", "times", "most"))
    print(f"{what}: {seconds:.1f} CPU seconds, {times:.2f} times the {before:.1f} {yardstick}.")
    print(f"The limit of {most} times is {'met' if timing['passed'] else 'MISSED'}.")
