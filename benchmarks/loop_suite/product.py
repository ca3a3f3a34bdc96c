"""A world as a running product: a service that decides with the published file, and a warehouse."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

from timeloom import jobs, rl
from timeloom.pipeline.worlds.process import draw_actions
from timeloom.pipeline.worlds.simulation import Users
from timeloom.pipeline.worlds.truth import Truth, truth
from timeloom.pipeline.worlds.world import World

CONFIG = Path(__file__).parents[2] / "examples/daily_loop.yaml"
BREAKING = "f_activity"
_FIRST_DAY = date(2026, 3, 2)
_HOUR = 3600


def ds(day: int) -> str:
    return (_FIRST_DAY + timedelta(day)).isoformat()


@dataclass
class Product:
    """Until a policy is published, the world's own logger decides."""

    world: World
    folder: Path
    arrivals: int
    """The users who start an episode each day. In a world of one step, they return from a pool."""
    broken_days: range = range(0)
    """On these, the feature store gives `BREAKING` in another unit, to the service and to the warehouse."""
    seed: int = 0
    cohorts: list[Users] = field(default_factory=list)

    @property
    def policy(self) -> Path:
        return self.folder / "serving/policy.onnx"

    def live(self, day: int, policy: Path | None) -> None:
        """Serve one day with this file, and write its partitions. Days come in order."""
        random = np.random.default_rng([self.seed, day])
        predictor = rl.Predictor(policy, seed=int(random.integers(2**31))) if policy else None
        if self.world.steps == 1:
            ids = random.choice(4 * self.arrivals, self.arrivals, replace=False)
        else:
            ids = day * self.arrivals + np.arange(self.arrivals)
        cohorts = [*self.cohorts, replace(Users.arriving(self.world, self.arrivals, random), ids=ids)]
        self.cohorts, parts = [], []
        for users in cohorts:
            features = users.frame()
            features[BREAKING] *= 60 if day in self.broken_days else 1
            decided = self._decide(predictor, users, features, random)
            outcomes, rest = users.after(self.world.action_indices(decided["action"]), random)
            decided = decided.assign(terminal=~np.isin(users.ids, rest.ids), amount=outcomes["reward"])
            parts.append(pd.concat([features, decided], axis=1).assign(user_id=users.ids))
            self.cohorts += [rest] if len(rest.ids) else []
        rows = pd.concat(parts, ignore_index=True)
        seconds = random.integers([6 * _HOUR, 0], [8 * _HOUR, 12 * _HOUR], (len(rows), 2))
        rows["sent_at"] = pd.Timestamp(ds(day), tz="UTC") + pd.to_timedelta(seconds[:, 0], "s")
        rows["ordered_at"] = rows["sent_at"] + pd.to_timedelta(seconds[:, 1], "s")
        logged = ["action", "action_probability", "possible_actions", *["terminal"] * (self.world.steps != 1)]
        self._write("users", day - 1, rows[["user_id", *features.columns]])  # As of the evening before.
        self._write("decisions", day, rows[["user_id", "sent_at", *logged]])
        self._write("orders", day, rows.loc[rows["amount"] > 0, ["user_id", "ordered_at", "amount"]])

    def turn(self, day: int, **settings: dict) -> tuple[int, dict]:
        """The exit status and the results of the example's run, on the morning after `day`."""
        tables = {"decisions": "decisions", "outcomes": "orders", "snapshots": "users"}
        own = {
            "loop": {"to_ds": ds(day)},
            "join": {key: str(self.folder / "warehouse" / name) for key, name in tables.items()},
            "prepare": {"bandit": self.world.steps == 1},
            "publish": {"output": str(self.policy)},
        }
        sections = {key: own.get(key, {}) | settings.get(key, {}) for key in own | settings}
        try:
            return 0, jobs.run(CONFIG, self.folder / "out", overwrite=True, **sections)
        except (rl.RefusedError, rl.AlertError) as error:
            return error.exit_status, error.result

    def true_value(self, policy: Path, gamma: float, rows: int) -> Truth:
        """Of the file as the predictor serves it, on sound features."""
        predictor = rl.Predictor(policy)

        def probabilities(features: pd.DataFrame) -> pd.DataFrame:
            logged = self._served(predictor, features, self.world.state_of(features))
            return pd.DataFrame([each["action_probabilities"] for each in logged])

        return truth(self.world, probabilities, gamma, rows=rows)

    def _decide(
        self,
        predictor: rl.Predictor | None,
        users: Users,
        features: pd.DataFrame,
        random: np.random.Generator,
    ) -> pd.DataFrame:
        if predictor:
            logged = pd.DataFrame(self._served(predictor, features, users.state))
            return logged[["action", "action_probability", "possible_actions"]]
        shares = self.world.logger.table[0, users.state]
        action = draw_actions(shares, random)
        return pd.DataFrame(
            {
                "action": np.array(self.world.actions)[action],
                "action_probability": shares[np.arange(len(action)), action],
                "possible_actions": self._allowed(users.state),
            }
        )

    def _served(self, predictor: rl.Predictor, features: pd.DataFrame, state: np.ndarray) -> Iterator[dict]:
        for row, allowed in zip(features.to_dict("records"), self._allowed(state), strict=True):
            yield predictor.decide(row, allowed).log_row

    def _allowed(self, state: np.ndarray) -> list[list[str]]:
        names = np.array(self.world.actions)
        by_state = [names[each].tolist() for each in self.world.process.allowed]
        return [by_state[each] for each in state]

    def _write(self, table: str, day: int, rows: pd.DataFrame) -> None:
        (folder := self.folder / f"warehouse/{table}/ds={ds(day)}").mkdir(parents=True, exist_ok=True)
        rows.to_parquet(folder / "part.parquet", index=False, coerce_timestamps="us")
