"""`collect`: a timeline from any Gym environment, in memory or as Parquet."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args, overload

import numpy as np
import pyarrow as pa

from timeloom.pipeline.artifacts import check_output, content_id
from timeloom.pipeline.collection.environments import EnvLike
from timeloom.pipeline.collection.policies import Policy, make_actor, policy_name
from timeloom.pipeline.collection.recording import record
from timeloom.pipeline.collection.settings import CollectSettings
from timeloom.pipeline.collection.simulator import Simulator
from timeloom.pipeline.collection.timelines import TimelineFormat
from timeloom.pipeline.collection.writing import Part, write_timeline
from timeloom.pipeline.errors import UsageError, did_you_mean
from timeloom.pipeline.progress import log, progress
from timeloom.pipeline.schema import TimelineManifest
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage import PathLike

TableKind = Literal["arrow", "pandas", "spark"]

ENDLESS_LIMIT = 100_000
"""Where episodes are truncated if there is no time limit: an episode is held in memory until it ends."""


@overload
def collect(
    env: EnvLike,
    rows: int,
    output: None = None,
    *,
    policy: Policy | None = None,
    to: TableKind = "arrow",
    spark: Any = None,
    **settings: Any,
) -> Any: ...
@overload
def collect(
    env: EnvLike,
    rows: int,
    output: PathLike,
    *,
    policy: Policy | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]: ...
def collect(
    env: EnvLike,
    rows: int,
    output: PathLike | None = None,
    *,
    policy: Policy | None = None,
    overwrite: bool = False,
    to: TableKind = "arrow",
    spark: Any = None,
    **settings: Any,
) -> Any:
    """Play `policy` (by default at random) and log exactly `rows` steps as a timeline. See `CollectSettings`.

    With an `output`, stream Parquet there and return a summary. Without one, return an Arrow table, or with
    `to` a pandas or a Spark DataFrame, the latter in the session `spark` or else the active one.
    """
    chosen = parse_settings(CollectSettings, settings)
    if isinstance(rows, bool) or not isinstance(rows, int | np.integer) or rows < 1:
        raise UsageError(f"rows must be a whole number, 1 or more (got {rows!r})")
    if to not in get_args(TableKind):
        raise UsageError(f'cannot return a table as "{to}". {did_you_mean(str(to), get_args(TableKind))}')
    if output is not None:
        if to != "arrow" or spark is not None:
            raise UsageError(
                "collect either writes to an output or returns a table: leave out `to` or the output"
            )
        check_output(output, TimelineManifest, overwrite)
    config = _config(chosen, policy)
    with _collecting(env, int(rows), policy, chosen, config) as (form, parts):
        if output is not None:
            return write_timeline(output, overwrite, form, parts, config)
        table = pa.concat_tables(table for buffer, slots in parts for table in form.tables(buffer, slots))
    if to == "spark" or spark is not None:
        from timeloom.pipeline.spark.tables import to_spark

        return to_spark(table, spark)
    return table.to_pandas(maps_as_pydicts="strict") if to == "pandas" else table


@contextmanager
def _collecting(
    env: EnvLike, rows: int, policy: Policy | None, settings: CollectSettings, config: dict[str, Any]
) -> Iterator[tuple[TimelineFormat, Iterator[Part]]]:
    # The date is part of the seed: otherwise two days would be the same episodes, counted twice.
    seed = [settings.seed, int(content_id(settings.ds), 16)]
    with (
        Simulator(
            env,
            settings.copies or min(1 + rows // 500, 128),
            native_copies=settings.copies or min(1 + rows // 64, 2048),
            seed=seed,
            time_limit=settings.time_limit,
            env_args=settings.env_args,
            longest=rows,
            endless_limit=ENDLESS_LIMIT,
        ) as simulator,
        progress(f"Collecting from {simulator.environment.id}", rows) as advance,
    ):
        environment = simulator.environment
        play = {
            key: value for key, value in config.items() if key not in ("domain", "multi_steps", "shuffle")
        }
        form = TimelineFormat(environment, settings, id_prefix=content_id(environment.id, play)[:12])
        actor = make_actor(policy, environment, np.random.default_rng(seed), settings.epsilon, settings.noise)
        parts = record(simulator, actor, rows, form.part_rows, advance)
        yield (
            form,
            _finished(parts, simulator, np.random.default_rng([*seed, 1]) if settings.shuffle else None),
        )


def _finished(
    parts: Iterator[Part], simulator: Simulator, random: np.random.Generator | None
) -> Iterator[Part]:
    """Shuffle each part if there is a `random`, and say at the end what the user may not expect."""
    lacks_density = was_cut = False
    for buffer, slots in parts:
        lacks_density |= bool(np.isnan(buffer.field("action_probability", slots)).any())
        was_cut |= bool(np.max(buffer.field("sequence_number", slots)) + 1 == ENDLESS_LIMIT)
        yield buffer, slots if random is None else random.permutation(slots)
    if lacks_density:
        log.warning("a continuous policy without noise has no density, so action_probability is null")
    if was_cut and not simulator.environment.time_limit:
        log.warning(
            "episodes were truncated after %d steps. Choose the limit with time_limit.", ENDLESS_LIMIT
        )


def _config(settings: CollectSettings, policy: Policy | None) -> dict[str, Any]:
    """What the manifest records. An environment argument that is not JSON stands as its type's name."""
    config = settings.model_dump(exclude={"env_args"}) | {"policy": policy_name(policy)}
    if model_id := getattr(policy, "model_id", None):
        config["model_id"] = str(model_id)
    arguments = json.dumps(
        settings.env_args, skipkeys=True, default=lambda value: f"<{type(value).__name__}>"
    )
    return config | {"env_args": json.loads(arguments, parse_constant=str)}
