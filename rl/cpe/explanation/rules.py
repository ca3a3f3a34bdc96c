"""A segment's rule: conditions on the features as they were logged, and their wording."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from timeloom.rl.cpe.data.discounting import Bools
from timeloom.rl.report.schema import Condition

Rule = tuple[Condition, ...]
"""All of them must hold."""

EVERYONE = "all episodes"

_OPPOSITES = {"<=": ">", ">": "<=", "in": "not in", "not in": "in"}
_PLAIN_WORD = re.compile(r"(?!(and|or|missing)$)[\w.+/-]+")


def opposite(condition: Condition) -> Condition:
    return condition.model_copy(
        update={"operator": _OPPOSITES[condition.operator], "or_missing": not condition.or_missing}
    )


def holds(rule: Sequence[Condition], frame: pd.DataFrame) -> Bools:
    """[rows] Whether each row of raw features meets the rule."""
    found = np.ones(len(frame), np.bool_)
    for each in rule:
        column, operator = frame[each.feature], each.operator
        is_low = column.isin(each.values) if operator in ("in", "not in") else column <= each.values[0]
        found &= np.where(column.isna(), each.or_missing, is_low == (operator in ("<=", "in")))
    return found


def wording(rule: Rule, seen: pd.DataFrame) -> str:
    """The shortest text that means the rule for the rows that were `seen`."""
    names = dict.fromkeys(each.feature for each in rule)
    parts = [_of_feature([each for each in rule if each.feature == name], seen[[name]]) for name in names]
    if len(parts) == 1:
        return parts[0][0]
    return " and ".join(f"({text})" if has_or else text for text, has_or in parts) or EVERYONE


def _of_feature(conditions: list[Condition], seen: pd.DataFrame) -> tuple[str, bool]:
    """The text of all conditions on one feature, and whether it has an "or"."""
    name = conditions[0].feature

    def values(operator: str) -> list[str | float]:
        return [value for each in conditions if each.operator == operator for value in each.values]

    column = seen[name][holds(conditions, seen)]
    left, excluded = sorted(column.dropna().unique()), values("not in")
    if not left:
        return f"{name} is missing", False
    if len(left) <= len(excluded) or values("in"):
        terms = [f"{name} = {_shown(left[0])}" if len(left) == 1 else f"{name} in {_listed(left)}"]
    else:
        terms = [f"{name} > {_shown(max(above))}"] if (above := values(">")) else []
        terms += [f"{name} <= {_shown(min(below))}"] if (below := values("<=")) else []
        if excluded:
            one = len(excluded) == 1
            terms.append(f"{name} != {_shown(excluded[0])}" if one else f"{name} not in {_listed(excluded)}")
    text = " and ".join(terms) or f"{name} is not missing"
    return (f"{text} or {name} is missing", True) if column.isna().any() else (text, False)


def _listed(values: Sequence[str | float]) -> str:
    return f"({', '.join(map(_shown, sorted(values)))})"


def _shown(value: str | float) -> str:
    if isinstance(value, str):
        return value if _PLAIN_WORD.fullmatch(value) else json.dumps(value, ensure_ascii=False)
    return f"{value + 0.0:.15g}"
