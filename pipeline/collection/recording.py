"""Exactly so many rows of whole episodes, a replay buffer at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from timeloom.pipeline.collection.playing import play
from timeloom.pipeline.collection.policies import Actor
from timeloom.pipeline.collection.simulator import Rows, Simulator
from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.columns import DenseColumn
from timeloom.pipeline.replay.links import Slots

_GROWTH = 16  # A round has at most this many times the episodes that its estimate of their length rests on.


def record(
    simulator: Simulator, actor: Actor, rows: int, part_rows: int, advance: Callable[[int], None]
) -> Iterator[tuple[ReplayBuffer, Slots]]:
    """Buffers of about `part_rows`, each with the indices of its rows, episode by episode as they started.

    Episodes are played in rounds, each of as many as are likely to be needed, so little is played in vain.
    """
    played = 0
    while played < rows:
        buffer, before = ReplayBuffer(None, keep_float64=True), played
        goal = min(played + part_rows, rows)
        while played < goal:
            for step in play(
                simulator, actor, _episodes_for(goal - played, played, simulator), goal - played
            ):
                store(buffer, step)
                transitions = len(step["closing"]) - int(np.count_nonzero(step["closing"]))
                advance(max(0, min(transitions, rows - played)))
                played += transitions
        slots = in_episode_order(buffer)[: rows - before]
        # Only the very last episode can be unfinished. The row that followed holds its next state and action.
        buffer.links.truncated[slots[-1]] = not buffer.links.terminal[slots[-1]]
        yield buffer, slots


def store(buffer: ReplayBuffer, rows: Rows) -> None:
    """Add a simulator's rows. If its first mask comes late, the rows before it were unrestricted."""
    if "allowed" in rows and buffer.columns and "allowed" not in buffer.columns:
        buffer.columns["allowed"] = DenseColumn(
            np.ones((buffer.links.size + 1, rows["allowed"].shape[1]), bool)
        )
    buffer.add(**rows)


def in_episode_order(buffer: ReplayBuffer) -> Slots:
    """The rows of a buffer that has not wrapped around, less the closing ones."""
    slots = np.flatnonzero(~buffer.links.closing[: buffer.stored])
    return slots[np.argsort(buffer.field("mdp_id", slots), kind="stable")]


def _episodes_for(rows: int, played: int, simulator: Simulator) -> int:
    certain = math.ceil(rows / (simulator.limit or rows))
    likely = math.ceil(rows * simulator.started / played) if played else 0
    return max(certain, min(likely, _GROWTH * simulator.started))
