"""The closed loop: a service logs through the predictor, `run` publishes, and the service switches.

    python examples/closed_loop.py FOLDER

The service is simulated. On each of three days it sends a user an email, a push message or nothing. Older
users click on emails and younger ones on push messages. A message may tire a user, and the next one then
gets no click and may make them unsubscribe.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from timeloom import jobs, rl
from timeloom.pipeline import spark

CONFIG = Path(__file__).with_suffix(".yaml")
DAYS = 3
USERS = 4000


def serve(predictor: rl.Predictor, week: str, users: int = USERS) -> Iterator[dict]:
    """The service: each decision's log row, with what came of it."""
    world = random.Random(week)
    for user in range(users):
        age, device, is_tired = world.randint(18, 72), world.choice(["phone", "phone", "laptop"]), False
        allowed = ["email", "push", "none"] if device == "phone" else ["email", "none"]
        for day in range(DAYS):
            features = {"age": age, "device": device, "tired": int(is_tired), "day": day}
            decision = predictor.decide(features, allowed, mdp_id=f"{week}/{user}", sequence_number=day)

            is_sent = decision.action != "none"
            appeal = 0.8 if (decision.action == "email") == (age > 45) else 0.2
            clicks = is_sent and not is_tired and world.random() < appeal
            leaves = is_sent and is_tired and world.random() < 0.5
            is_tired = is_sent and world.random() < 0.5
            yield decision.log_row | {
                "reward": clicks - 0.5 * leaves,
                "metrics": {"unsubscribe": int(leaves)},
                "terminal": leaves or day == DAYS - 1,
            }
            if leaves:
                break


def write_log(rows: Iterator[dict], file: Path) -> str:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def true_return(policy: Path) -> float:
    """What only a simulation can tell: the mean return of new users."""
    return sum(row["reward"] for row in serve(rl.Predictor(policy, seed=0), "truth")) / USERS


def publish_random_policy(folder: Path, policy: Path) -> None:
    """Something to start from. A few rows name the features and the actions, and it only explores."""
    rows = (
        {
            "mdp_id": str(index),
            "sequence_number": 0,
            "state_features": {"age": 18 + index, "device": device, "tired": index % 2, "day": index % DAYS},
            "action": action,
            "reward": index % 2,
        }
        for index, (device, action) in enumerate(
            [("phone", "push"), ("laptop", "email"), ("phone", "none")] * 9
        )
    )
    spark.prepare(write_log(rows, folder / "start.jsonl"), folder / "start/dataset")
    rl.train(folder / "start/dataset", folder / "start/model", steps=1, policy={"epsilon": 1})
    rl.export(folder / "start/model", policy)


def main(folder: Path) -> list[float]:
    """Returns the true return of each policy that was served."""
    folder.mkdir(parents=True)
    policy = folder / "policy.onnx"
    publish_random_policy(folder, policy)
    returns = [true_return(policy)]
    print(f"start: true return {returns[-1]:.2f}")

    # Each policy explores less than the last, but enough for its log to judge the next.
    for number, (week, epsilon) in enumerate({"week1": 0.5, "week2": 0.1}.items()):
        predictor = rl.Predictor(policy, seed=number)  # The service switches by opening the file again.
        log = write_log(serve(predictor, week), folder / f"{week}.jsonl")
        places = {"input": log, "publish": {"output": str(policy)}}
        result = jobs.run(CONFIG, folder / week, **places, train={"policy": {"epsilon": epsilon}})
        returns.append(true_return(policy))
        estimate = result["evaluate"]["headline"]["value"]
        print(f"{week}: published, estimated return {estimate:.2f}, true return {returns[-1]:.2f}")

    silent = {"reward_boost": {"none": 5}, "policy": {"epsilon": 0.5}}
    try:  # A deliberately bad model, which is paid to stay silent.
        jobs.run(CONFIG, folder / week, overwrite=True, **places, train=silent)
    except rl.RefusedError as refusal:
        print(f"bad model: {refusal}")
    return returns


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("usage: python closed_loop.py FOLDER, where FOLDER does not exist yet")
    with spark.spark_session(brief=True):  # All the runs share it, and their tables are small.
        main(Path(sys.argv[1]))
