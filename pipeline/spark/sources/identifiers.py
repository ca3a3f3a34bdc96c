"""Numbers for names and for categories. They depend on the text alone, so every run gives the same ones.

Stored timelines rely on these formulas. Each is here twice, for Python and for Spark.
"""

import re
import unicodedata
from collections.abc import Iterable
from zlib import crc32

from pyspark.sql import Column
from pyspark.sql import functions as F

_NUMBER = r"^(?:0|-?[1-9][0-9]{0,18})$"
_NAMED = 2**52  # The ids of names lie from here to 2**53, so JSON holds them exactly.
_CODES = 2**24  # float32 holds every whole number up to here.


def is_number(name: str) -> bool:
    return bool(re.fullmatch(_NUMBER, name)) and -(2**63) <= int(name) < 2**63


def plain_name(name: str) -> str:
    """Letter case does not matter in a name, and a space is as good as an underscore."""
    return name.strip(" ").lower().replace(" ", "_")


def feature_id(name: str) -> int:
    """A name that is a whole number is that id."""
    if is_number(name):
        return int(name)
    plain = plain_name(name)
    return _NAMED + crc32(plain.encode()) * 2**20 + crc32(plain[::-1].encode()) % 2**20


def feature_id_of(name: Column) -> Column:
    plain = F.replace(F.lower(F.trim(name)), F.lit(" "), F.lit("_"))
    return F.coalesce(_number(name), _hashed(plain))


def item_id_of(text: Column) -> Column:
    """The id of an entry of an id list."""
    return F.coalesce(_number(text), _hashed(text))


def category_code(text: str) -> int:
    return crc32(text.encode()) % _CODES + 1


def category_code_of(text: Column) -> Column:
    return F.crc32(text.cast("binary")) % _CODES + 1


def composed(text: str) -> str:
    """An accent may be stored apart from its letter, as macOS does. It is the same category."""
    return unicodedata.normalize("NFC", text)


def assign_codes(texts: Iterable[str]) -> dict[str, int]:
    """Of texts that would share a code, the first in sorted order keeps it and the others get free ones."""
    codes = {text: category_code(text) for text in sorted(set(map(composed, texts)))}
    taken, seen = set(codes.values()), set()
    for text, code in codes.items():
        if code in seen:
            while code in taken:
                code = code % _CODES + 1
            codes[text] = code
            taken.add(code)
        seen.add(code)
    return codes


def _number(text: Column) -> Column:
    return F.when(text.rlike(_NUMBER), text.try_cast("long"))


def _hashed(text: Column) -> Column:
    return F.crc32(text.cast("binary")) * 2**20 + F.crc32(F.reverse(text).cast("binary")) % 2**20 + _NAMED
