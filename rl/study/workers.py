"""Running jobs on this machine's cores."""

import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import as_completed

from joblib.externals import loky

from timeloom.pipeline.errors import TimeloomError

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def run_locally(jobs: Sequence[Callable[[], str]], workers: int | None) -> Generator[str, None, None]:
    """Each job's result, as it finishes. Unlike `multiprocessing`, loky never reruns the caller's script."""
    workers = min(workers or loky.cpu_count(), len(jobs))
    if workers <= 1:
        yield from (job() for job in jobs)
        return
    pool = loky.ProcessPoolExecutor(
        workers, initializer=follow_parent, initargs=(os.getpid(),), env=ONE_THREAD
    )
    try:
        for finished in as_completed([pool.submit(job) for job in jobs]):
            yield finished.result()
    except loky.BrokenProcessPool:
        raise TimeloomError(
            "a worker process died, perhaps for lack of memory. Run the study again to resume it, with fewer "
            "--workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def follow_parent(parent: int) -> None:
    """A worker leaves Ctrl-C and stdout to its parent, and ends when the parent does, even by a kill."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    threading.Thread(target=watch, daemon=True).start()
