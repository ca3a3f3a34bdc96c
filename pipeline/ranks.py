"""This process's place among those that torchrun started."""

import os


def launched_rank() -> tuple[int, int]:
    """Its rank, and how many there are. Other tools leave RANK set too, so that alone does not count."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def local_rank() -> int | None:
    """Its rank on this machine, if it is one of several processes."""
    return int(os.environ["LOCAL_RANK"]) if launched_rank()[1] > 1 else None
