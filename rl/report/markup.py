"""HTML from Python values. A plain string is always text; only `Html` passes as markup."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Controls, the marks that reverse the text after them, and what UTF-8 cannot hold."""


class Html(str):
    """Markup. Any operation on it gives a plain string again, which is escaped."""


Child = str | None
"""None is left out."""


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def join(*children: Child) -> Html:
    return Html("".join(c if isinstance(c, Html) else escape(printable(c)) for c in children if c))


def tag(name: str, /, *children: Child, **attributes: str | None) -> Html:
    """`class_` is the attribute class, and `aria_label` is aria-label."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def number(value: float | None, signed: bool = False) -> str:
    """Four significant digits, or every digit of a whole part that can still be read."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    form = ",.0f" if 1e3 <= abs(value) < 1e12 else ".4g"
    shown = f"{value:{'+' if signed else ''}{form}}" if value else "0"
    return shown.replace("-", "\N{MINUS SIGN}")


def table(header: Sequence[str], rows: Iterable[Sequence[Child]], numeric: Collection[int] = ()) -> Html:
    """The columns in `numeric` are set to the right. On a narrow screen each row becomes a block."""

    def row(cell: str, values: Sequence[Child]) -> Html:
        cells = (
            tag(cell, value, class_="number" if at in numeric else None, data_label=header[at] or None)
            for at, value in enumerate(values)
        )
        return tag("tr", *cells)

    body = tag("tbody", *(row("td", values) for values in rows))
    return tag("div", tag("table", tag("thead", row("th", header)), body), class_="table")


def facts(values: Mapping[str, Child]) -> Html:
    """Labels with their values. One whose value is None is left out."""
    known = ((label, value) for label, value in values.items() if value is not None)
    return tag("dl", *(tag("div", tag("dt", label), tag("dd", value)) for label, value in known))


def details(summary: str, *children: Child) -> Html:
    return tag("details", tag("summary", summary), *children)


def badge(text: str, tone: str) -> Html:
    """`tone` is good, bad or unsure."""
    return tag("span", text, class_=f"badge {tone}")


def note(*children: Child) -> Html:
    return tag("p", *children, class_="note")
