"""Builds the Spark expression that parses each of Timeloom's columns from the user's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import invert

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from timeloom.pipeline.formats.identifiers import feature_id
from timeloom.pipeline.spark.expressions import constants
from timeloom.pipeline.spark.sources.files.raw_table import RawColumn
from timeloom.pipeline.spark.sources.schema import scalars, times
from timeloom.pipeline.spark.sources.schema.containers import (
    Entries,
    first_fault,
    pairs_in,
    read_list,
    singleton_list,
    unparsed_fault,
)
from timeloom.pipeline.spark.sources.schema.identifiers import feature_id_of, item_id_of
from timeloom.pipeline.spark.sources.schema.inference import ACTIONS, InferredSchema
from timeloom.pipeline.spark.sources.schema.profiling import ValueProfile
from timeloom.pipeline.spark.sources.schema.scalars import as_text, let, parse_result
from timeloom.pipeline.spark.sources.schema.vocabulary import Vocabulary

_IDS = ("mdp_id", "split_unit")
_NUMBERS = ("reward", "action_probability", "sample_weight")
_CONVERSIONS: dict[str, Callable[[Column], Column]] = {"terminal": invert, "action_probability": F.exp}
"""How each column follows from the other form that a table may have it in."""
_IF_CATEGORY = "; if it is a category, list the feature in the setting categorical"


@dataclass(frozen=True)
class ColumnParser:
    """Parses columns by what was inferred of the table: its schema, its value formats and its categories."""

    schema: InferredSchema
    profile: ValueProfile
    vocabularies: Mapping[str, Vocabulary]
    time_zone: str

    def read(self, name: str) -> Column:
        """The parse result of Timeloom's column `name`."""
        field = self.schema.mapping.ours.get(name)
        read: Callable[[RawColumn], Column] = partial(
            self._map if self.schema.space(name) else self._single, name
        )
        if name == "clicks" and field and field.is_text:  # pandas writes [True, False].
            field = field.with_value(F.lower(field.column))
        for _ in range(self.schema.depth(name)):
            read = partial(read_list, read=read)
        result = read(field) if field else self._map(name, None)
        if (other := self.schema.mapping.converted.get(name)) is None:
            return result
        converted = let(read(other), lambda it: parse_result(_CONVERSIONS[name](it["value"]), it["fault"]))
        if other is field:
            return converted
        return let(
            result, lambda it: F.when(it["value"].isNull() & it["fault"].isNull(), converted).otherwise(it)
        )

    def _single(self, name: str, field: RawColumn) -> Column:
        mark, order = self.profile.decimal_mark, self.profile.date_order
        if name in _IDS:
            return parse_result(scalars.as_digits(field))
        if name in ACTIONS:
            return parse_result(F.trim(as_text(field)) if self.schema.table.from_text else as_text(field))
        if name == "ds":
            return times.read_day(field, order, self.time_zone, self.profile.ds_is_spelled_out)
        if name in ("terminal", "truncated", "clicks"):
            return scalars.read_boolean(field)
        if name in _NUMBERS or self.schema.type_of(name) == T.ArrayType(T.DoubleType()):
            return scalars.read_number(field, mark)
        if name in ("slate", "best_slate") and isinstance(field.type, T.BooleanType):
            scalars.refuse(field, "positions among the candidates")
        is_time = isinstance(field.type, T.TimestampType | T.TimestampNTZType | T.DateType)
        if name == "sequence_number" and (is_time or self.profile.sequence_is_time):
            return times.read_microseconds(field, order, self.time_zone)
        return scalars.read_integer(field, mark)

    def _map(self, name: str, field: RawColumn | None) -> Column:
        space = str(self.schema.space(name))
        if space == "id_lists":
            read = self._scores if "score" in name else _ids
            parts = [_each_value(field, feature_id_of, read)] if field else []
            for wide in self.schema.wide(name):
                parts.append(F.array(_keyed(F.lit(feature_id(wide.name)).cast("long"), read(wide))))
        else:
            entries = self.schema.entries(name, field)
            if (plain := self._of_plain_columns(name, space, entries)) is not None:
                return plain
            parts = [self._entries(space, part) for part in entries]
        if not parts:  # The state is all id lists.
            return parse_result(F.create_map())
        is_bare_action = name in ACTIONS and not self.schema.has_vector_actions()
        return _to_map(parts, field.name if field else name, None if is_bare_action else field)

    def _of_plain_columns(self, name: str, space: str, entries: list[Entries]) -> Column | None:
        """The parse result of a map whose keys are all columns, some of numbers. None for any other.

        Numbers have no faults, so they skip the lambdas, which Spark interprets for each entry.
        """
        if not entries or entries[0].numbers is None or not all(part.keys for part in entries):
            return None
        is_named = space not in self.vocabularies
        keys = [[key if is_named else feature_id(key) for key in part.keys or ()] for part in entries]
        if len(set().union(*keys)) < sum(map(len, keys)):
            return None
        known = constants(keys[0]).cast("array<string>" if is_named else "array<long>")
        numbers = let(F.map_from_arrays(known, entries[0].numbers), _without_nulls)
        if len(entries) == 1:
            return parse_result(numbers)
        texts = _to_map([self._entries(space, part) for part in entries[1:]], name, None)
        return let(texts, lambda it: parse_result(F.map_concat(numbers, it["value"]), it["fault"]))

    def _entries(self, space: str, part: Entries) -> Column:
        """An array of structs of `key`, `value` and `fault`."""
        vocabulary = self.vocabularies.get(space)
        mark = "." if part.in_json else self.profile.decimal_mark
        categorical = [key for key, codes in vocabulary.categories.items() if codes] if vocabulary else []
        known = self.schema.categorical.known
        large = [key for key in categorical if (space, key) in known.large_codes]
        expected = scalars.a_number(mark) + (_IF_CATEGORY if vocabulary and not known.names else "")

        def read(pair: Column, key: Column) -> Column:
            name, value = pair.getField("key"), pair.getField("value")
            if not part.is_text:
                return _entry(key, value)
            text = F.trim(value)
            fault = partial(scalars.parse_fault, name, text, expected)
            number = let(scalars.parse_number(text, mark), lambda number: _entry(key, number, fault(number)))
            if not (vocabulary and categorical):
                return number

            def coded(text: Column) -> Column:
                category = _entry(key, vocabulary.code(key, text))
                return F.when(key.isin(categorical) & text.isNotNull(), category).otherwise(number)

            if not large:
                return coded(text)
            # Among large codes a word is no value, or a fault, as in any feature of numbers.
            digits = scalars.digits_of(text, self.profile.decimal_mark)
            return let(F.when(key.isin(large), digits).otherwise(text), coded)

        if vocabulary is None:
            return F.transform(part.pairs, lambda pair: read(pair, pair.getField("key")))
        if part.keys:
            ids = constants(list(map(feature_id, part.keys))).cast("array<long>")
            return F.zip_with(part.pairs, ids, read)
        return F.transform(
            part.pairs, lambda pair: let(feature_id_of(pair.getField("key")), partial(read, pair))
        )

    def _scores(self, field: RawColumn) -> Column:
        read = partial(scalars.read_number, mark=self.profile.decimal_mark)
        return _to_map([_each_value(field, item_id_of, read)], field.name, field)


def _without_nulls(numbers: Column) -> Column:
    is_whole = ~F.array_contains(F.map_values(numbers), math.inf)  # A null among the values makes it null.
    return F.when(is_whole, numbers).otherwise(F.map_filter(numbers, lambda _, value: value.isNotNull()))


def _ids(field: RawColumn) -> Column:
    if not (field.is_nested or field.is_text):
        field = singleton_list(field, field.column.isNotNull())

    def read(item: RawColumn) -> Column:
        is_id = isinstance(item.type, T.IntegralType)
        identifier = item.column.cast("long") if is_id else item_id_of(scalars.as_digits(item))
        return parse_result(
            identifier, F.when(item.column.isNull(), f"{field.name} has a null among its ids")
        )

    return read_list(field, read, of_ids=True)


def _each_value(
    field: RawColumn, key_of: Callable[[Column], Column], read: Callable[[RawColumn], Column]
) -> Column:
    pairs, values = pairs_in(field)
    return F.transform(
        pairs,
        lambda pair: _keyed(key_of(pair.getField("key")), read(values.with_value(pair.getField("value")))),
    )


def _keyed(key: Column, result: Column) -> Column:
    return let(result, lambda bound: _entry(key, bound.getField("value"), bound.getField("fault")))


def _entry(key: Column, value: Column, fault: Column | None = None) -> Column:
    fault = F.lit(None).cast("string") if fault is None else fault
    return F.struct(key.alias("key"), value.alias("value"), fault.alias("fault"))


def _to_map(parts: list[Column], name: str, source: RawColumn | None) -> Column:
    """The parse result of a map from arrays of entries. The first is null if `source` did not parse."""

    def finish(bound: Column) -> Column:
        whole = F.get(bound, 0)
        entries = F.flatten(F.filter(bound, lambda part: part.isNotNull()))
        kept = F.filter(entries, lambda entry: entry.getField("value").isNotNull())
        faults = [unparsed_fault(source, whole, "a JSON object or list"), first_fault(entries)]

        def build(kept: Column) -> Column:
            keys = kept.getField("key")
            is_sound = F.size(F.array_distinct(F.array_compact(keys))) == F.size(keys)
            is_there = F.exists(bound, lambda part: part.isNotNull())
            value = F.when(is_there & is_sound, F.map_from_arrays(keys, kept.getField("value")))
            bad_key = F.when(~is_sound, f"{name} has a key twice, or a null key")
            return parse_result(value, F.coalesce(*faults, bad_key))

        return let(kept, build)

    return let(F.array(*parts), finish)
