"""Runs trials on this machine, each worker in a pool of its own, so that its death costs only its trial."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from joblib.externals import loky

from timeloom.pipeline.errors import TimeloomError
from timeloom.pipeline.progress import console
from timeloom.rl.study.workers import ONE_THREAD, follow_parent

Submit = Callable[[Callable[[], str]], Future[str]]

USUAL_WORKERS = 4


def local_workers() -> int:
    return int(min(loky.cpu_count(), USUAL_WORKERS))


@contextmanager
def local_pool(workers: int) -> Iterator[Submit]:
    """With one worker, jobs run in this process as they are submitted."""
    if workers == 1:
        yield _run_now
        return
    pools, idle = [_new_pool() for _ in range(workers)], SimpleQueue[int]()
    for slot in range(workers):
        idle.put(slot)

    def run(job: Callable[[], str]) -> str:
        slot = idle.get()
        try:
            return str(pools[slot].submit(job).result())
        except loky.BrokenProcessPool:
            pools[slot] = _new_pool()
            raise TimeloomError(
                "its process died, perhaps for lack of memory. Try fewer --workers."
            ) from None
        finally:
            idle.put(slot)

    with ThreadPoolExecutor(workers) as threads:
        try:
            yield lambda job: threads.submit(run, job)
        finally:
            for pool in pools:
                pool.shutdown(kill_workers=True)


def _run_now(job: Callable[[], str]) -> Future[str]:
    future = Future[str]()
    future.set_result(job())
    return future


def _new_pool() -> Any:
    return loky.ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(),), env=ONE_THREAD)


def _start(parent: int) -> None:
    follow_parent(parent)
    console.quiet = True  # Its progress bars would overwrite the parent's.
