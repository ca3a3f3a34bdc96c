"""The working columns that the stages add to a table, groups of the schema's columns, and shared limits."""

import numpy as np

IN_RANGE = "__in_range"
"""Whether the row is in the date range. Other rows are read only to link and number those that are."""
FINGERPRINT = "__fingerprint"
"""A hash of all that was read of the row."""
COPIES = "__copies"
"""How many times the row was delivered."""
ERRORS = "__errors"
WARNINGS = "__warnings"
"""The names of the checks that the row failed, with commas between."""
UNMET = "__unmet"
"""The first of the user's `row_checks` that the row failed."""
ARMS = "__arms"
UNIFORM = "__uniform"
"""With `--probability uniform`: the choices that the row had, and the chance of the one that it took."""
HAS_NEXT = "__has_next"
"""Whether the row is not terminal, and its next state is known."""
END_UNCERTAIN = "__end_uncertain"
"""Whether a quarantined row may have followed the last one of this episode."""
ENDS_EPISODE = "__ends_episode"
"""Whether the row is terminal if it is its episode's last, and its flags do not say."""
IS_OUTLIER = "__is_outlier"
"""Whether the row is of an episode that `outlier_percentile` leaves out."""
CLOSING = "__closing"
CLOSING_ENDS = "__closing_ends"
"""Whether the row only closes its episode; and if so, whether that is a true end where no flag says."""
SHARES_UNPLACED = "__shares_unplaced"
"""With `restart_after_end`: some row of the same original id has no sequence number."""
UNIT = "__unit"
"""The value of `split_by`."""
FIRST_DS = "__first_ds"
"""The day on which the episode started."""
STATUS = "__status"
"""What becomes of the row: `kept`, `quarantined`, `filtered`, or `context` outside the date range."""
SPLIT = "__split"
"""The row's part of the dataset, as a position in `SPLITS`."""
ORDER = "__order"
"""A seeded hash of the row's keys. It decides the row's file, its place there, and its samples."""
FILE = "__file"
"""The number of the row's file."""
DAY = "__day"
"""`ds` as a date."""
EPISODE = "__episode"
"""A hash of `mdp_id`."""
THINNED = "__thinned"
NEXT_THINNED = "__next_thinned"
"""Whether the row's state, or its next, is only in the dataset's files, and no longer in its stored steps."""
WINDOW = "__window"
"""An array of structs: the up to K steps that start at the row."""

STATE_COLUMNS = ("state_features", "state_id_list_features", "state_id_score_list_features")
KEYS = ("mdp_id", "sequence_number")
OF_HISTORY = (*KEYS, "ds", "terminal", "reward", UNIT)
"""What is read of the rows before the date range, to number the steps and to see where the log ends."""
ACTIONS = ("action", "next_action")
ACTION_SETS = ("possible_actions", "possible_next_actions")
ROUTINE_WARNINGS = ("", "missing_probability")
"""The `WARNINGS` of a row without a fault of its own: a log may have no probabilities at all."""

LARGEST = float(np.finfo(np.float32).max)
"""The largest finite number to a model, which computes in float32."""
HUGE = 1e20
"""The limit of plausible numbers: above every id and timestamp, and its square is infinite in float32."""
EXAMPLES = 5
"""How many rows a message shows."""
