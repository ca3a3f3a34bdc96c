"""`spark-submit join.py FLAGS` is `timeloom join FLAGS`, in the submitted job's own session."""

import sys

from timeloom.jobs.cli.main import main

if __name__ == "__main__":
    main(["join", *sys.argv[1:]])
