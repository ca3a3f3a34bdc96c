"""Lengths of time such as `36h`, moments such as `2026-03-05T12:00Z`, and time zones, as settings."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator

SECOND = 1_000_000
DAY = 86_400 * SECOND
"""In microseconds, as all times of a join are."""

_UNITS = {"week": 7 * DAY, "day": DAY, "hour": 3600 * SECOND, "minute": 60 * SECOND, "second": SECOND}
_SPELLINGS = {each: size for name, size in _UNITS.items() for each in (name[0], name[:3], name, f"{name}s")}
_PART = r"(\d+(?:\.\d+)?) *([a-z]+) *"
_LONGEST = 36_500 * DAY
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def microseconds(duration: str) -> int:
    """The length of `2d`, `1.5h`, `1d12h` or `30 minutes`. A capital M is refused: it may mean months."""
    parts = re.findall(_PART, duration) if re.fullmatch(f"(?:{_PART})+", duration) else []
    if not parts or any(unit not in _SPELLINGS for _, unit in parts):
        raise ValueError("it must be a length of time with a unit, such as 90s, 30m, 36h, 2d or 1w")
    return int(sum(Decimal(number) * _SPELLINGS[unit] for number, unit in parts))


def spelled(length: int) -> str:
    """Microseconds in the largest unit that divides them, up to days."""
    name, size = next((each for each in [*_UNITS.items()][1:] if not length % each[1]), ("second", SECOND))
    return f"{Decimal(length) / size:f}{name[0]}"


def instant(moment: str, zone: str) -> int:
    """Microseconds since 1970 of an ISO 8601 time, which is in `zone` unless it states an offset."""
    time = datetime.fromisoformat(moment)
    return (time.replace(tzinfo=time.tzinfo or time_zone(zone)) - _EPOCH) // timedelta(microseconds=1)


def as_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)


def iso(time: int) -> str:
    return as_datetime(time).isoformat().replace("+00:00", "Z")


def time_zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)


def _as_duration(value: Any) -> str:
    text = spelled(value // timedelta(microseconds=1)) if isinstance(value, timedelta) else str(value).strip()
    text = re.sub("[DHW]", lambda unit: unit[0].lower(), text)
    if microseconds(text) > _LONGEST:
        raise ValueError("it must be at most 100 years")
    return text


def _as_moment(value: Any) -> str:
    try:
        return datetime.fromisoformat(str(value).strip()).isoformat()
    except ValueError:
        raise ValueError("it must be a time such as 2026-01-31, or 2026-01-31T13:05:00Z") from None


def _as_zone(name: str) -> str:
    try:
        return str(time_zone(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("there is no such time zone; give a name such as Europe/Paris") from None


Zone = Annotated[str, AfterValidator(_as_zone)]
Duration = Annotated[str, BeforeValidator(_as_duration)]
Moment = Annotated[str, BeforeValidator(_as_moment)]
