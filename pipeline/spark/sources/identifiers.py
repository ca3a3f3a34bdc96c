"""The formulas of `timeloom.pipeline.identifiers` as Spark expressions, and codes for a set of categories."""

from collections.abc import Iterable

from pyspark.sql import Column
from pyspark.sql import functions as F

from timeloom.pipeline.identifiers import CODES, NAMED, NUMBER, category_code, composed


def feature_id_of(name: Column) -> Column:
    plain = F.replace(F.lower(F.trim(name)), F.lit(" "), F.lit("_"))
    return F.coalesce(_number(name), _hashed(plain))


def item_id_of(text: Column) -> Column:
    """The id of an entry of an id list."""
    return F.coalesce(_number(text), _hashed(text))


def category_code_of(text: Column) -> Column:
    return F.crc32(text.cast("binary")) % CODES + 1


def assign_codes(texts: Iterable[str]) -> dict[str, int]:
    """Of texts that would share a code, the first in sorted order keeps it and the others get free ones."""
    codes = {text: category_code(text) for text in sorted(set(map(composed, texts)))}
    taken, seen = set(codes.values()), set()
    for text, code in codes.items():
        if code in seen:
            while code in taken:
                code = code % CODES + 1
            codes[text] = code
            taken.add(code)
        seen.add(code)
    return codes


def _number(text: Column) -> Column:
    return F.when(text.rlike(NUMBER.replace("$", r"\z")), text.try_cast("long"))


def _hashed(text: Column) -> Column:
    return F.crc32(text.cast("binary")) * 2**20 + F.crc32(F.reverse(text).cast("binary")) % 2**20 + NAMED
