"""A user's table and its columns as they are stored, before they are mapped and parsed."""

from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, DataType, MapType, StringType, StructType

from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.spark.expressions import quoted

Dates = tuple[str | None, str | None]
"""The first and the last `ds`, either of which may be open."""

FAULT = "_timeloom_fault"
LINE = "_timeloom_line"


@dataclass(frozen=True)
class RawColumn:
    """A Spark expression with its name and type: a column of the table, or a value nested in one."""

    name: str
    column: Column
    type: DataType
    in_json: bool = False
    """Whether it lies inside JSON text, where the decimal mark is always a point."""

    @property
    def is_text(self) -> bool:
        return isinstance(self.type, StringType)

    @property
    def is_nested(self) -> bool:
        return isinstance(self.type, ArrayType | MapType | StructType)

    def with_value(self, column: Column, kind: DataType | None = None) -> "RawColumn":
        return replace(self, column=column, type=kind or self.type)

    def members(self) -> list["RawColumn"]:
        members = self.type.fields if isinstance(self.type, StructType) else []
        return [
            RawColumn(member.name, self.column.getField(member.name), member.dataType) for member in members
        ]


@dataclass(frozen=True)
class RawTable:
    """An opened table, with what its files tell about it."""

    frame: DataFrame
    place: str
    """What to call it in a message."""
    from_text: bool = False
    """Whether it is CSV or JSON. Then all columns are text, `LINE` is the row, and `FAULT` its error."""
    separator: str = ","
    manifest: TimelineManifest | None = None
    notes: tuple[str, ...] = ()
    is_json: bool = False
    """Whether it is JSON, in which a column that no row has a value for may not be there at all."""
    last_day: str | None = None
    """The latest of its `ds=` folders, opened or not, if Timeloom listed its files."""

    def fields(self) -> list[RawColumn]:
        own = (field for field in self.frame.schema if field.name not in (FAULT, LINE))
        return [RawColumn(field.name, F.col(quoted(field.name)), field.dataType) for field in own]
