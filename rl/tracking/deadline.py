"""Work for a tracker that may never answer."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

Tick = Callable[[float], None]
"""Call it before each request, with the seconds that this one may take beyond the usual limit."""


class Attempt:
    """Runs `work` in a thread that can be given up on.

    MLflow's own timeouts do not bound a database, an artifact store, or a server that answers in drips. The
    thread is a daemon, so it does not hold up the exit, and once given up it stops at its next tick.
    """

    def __init__(self, work: Callable[[Tick], None]) -> None:
        self._error: Exception | None = None
        self._is_given_up, self._since = False, time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(work,), name="timeloom-mlflow", daemon=True)
        self._thread.start()

    def is_done(self, within: float | None) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def wait(self, limit: float | None) -> Exception | None:
        """What went wrong, if anything. It gives up when a request has taken `limit` seconds."""
        try:
            while not self.is_done(0.05):
                if limit is not None and time.monotonic() - self._since > limit:
                    return TimeoutError(f"no answer in {limit:g} seconds")
            return self._error
        finally:
            self._is_given_up = True

    def _run(self, work: Callable[[Tick], None]) -> None:
        try:
            work(self._tick)
        except Exception as error:
            self._error = error

    def _tick(self, extra: float) -> None:
        if self._is_given_up:
            raise TimeoutError
        self._since = time.monotonic() + extra


@contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """For the block, set those variables that the user has not. MLflow is configured in no other way."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
