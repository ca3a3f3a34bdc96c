"""Simulates the log of an app that may notify each new user once a day: python data/make_notifications.py

A notification brings some users back today, and tires all of them. Tired users respond less, and leave.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pandas as pd

CHANNELS = np.array(["nothing", "email", "push"])
PLANS = np.array(["free", "student", "team"])
DAYS = 5
FIRST_SIGN_UP = np.datetime64("2026-03-02T00:00:00")

LIFT = np.array([[0.0, 0.05, 0.30], [0.0, 0.0, 0.45], [0.0, 0.45, -0.05]])
"""By plan and channel: what a notification adds to the chance that a rested user visits."""
STRAIN = np.array([0.0, 0.15, 0.35])
LOGGER = np.array([0.35, 0.40, 0.25])
"""Today's policy. It ignores who the user is, except that a push needs their consent."""


def simulate(users: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    plan = random.choice(len(PLANS), users, p=[0.45, 0.25, 0.30])
    allows_push = random.random(users) < 0.8
    age = np.where(random.random(users) < 0.15, np.nan, random.integers(18, 70, users))
    sign_up = FIRST_SIGN_UP + random.integers(0, 10 * 86_400, users).astype("timedelta64[s]")
    engagement, fatigue, stays = random.beta(2, 3, users), np.zeros(users), np.ones(users, bool)
    weights = LOGGER * np.column_stack([np.ones((users, 2)), allows_push])
    chances = weights / weights.sum(axis=1, keepdims=True)
    days = []
    for day in range(DAYS):
        channel = (random.random((users, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        visited = random.random(users) < 0.1 + 0.4 * engagement + LIFT[plan, channel] * (1 - fatigue)
        leaves = random.random(users) < 0.01 + 0.3 * fatigue * (channel > 0)
        moment = sign_up + np.timedelta64(day, "D")
        rows = {
            "user_id": [f"u{number:05d}" for number in range(users)],
            "decided_at": np.datetime_as_string(moment, timezone="UTC"),
            "ds": np.datetime_as_string(moment, unit="D"),
            "f_day": day + 1,
            "f_plan": PLANS[plan],
            "f_age": pd.array(age, dtype="Int64"),
            "f_engagement": engagement.round(2),
            "f_fatigue": fatigue.round(2),
            "allowed": np.where(allows_push, "nothing|email|push", "nothing|email"),
            "channel": CHANNELS[channel],
            "propensity": chances[np.arange(users), channel].round(6),
            "visited": visited.astype(int),
            "uninstalled": leaves.astype(int),
            "terminal": leaves | (day == DAYS - 1),
        }
        days.append(pd.DataFrame(rows)[stays])
        engagement = 0.8 * engagement + 0.2 * visited
        fatigue = np.minimum(0.6 * fatigue + STRAIN[channel], 1)
        stays = stays & ~leaves
    return pd.concat(days).sort_values(["decided_at", "user_id"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("notifications.csv.gz"))
    parser.add_argument("--users", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    text = simulate(arguments.users, arguments.seed).to_csv(index=False, lineterminator="\n")
    arguments.output.write_bytes(gzip.compress(text.encode(), mtime=0))
