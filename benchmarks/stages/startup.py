"""`timeloom --help` beside importing torch, each in a new process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stages.measuring import Plan, Result, as_long, medians, timed


def rate(plan: Plan) -> Iterator[Result]:
    commands = [
        [Path(sys.executable).with_name("timeloom"), "--help"],
        [sys.executable, "-c", "import torch"],
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, env=environment)
    for command in commands:  # The first run compiles, and fills the disk's cache.
        run(command)
    ours, peer = medians(plan, *(partial(timed, run, command) for command in commands))
    yield as_long("`timeloom --help` beside `import torch`", ours, peer, most=0.25)
