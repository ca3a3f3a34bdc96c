"""Learning: the Petastorm loader, networks, trainers and counterfactual policy evaluation."""

from typing import TYPE_CHECKING

from timeloom.pipeline.exports import lazy_exports

if TYPE_CHECKING:
    from timeloom.rl.cpe.evaluation import evaluate
    from timeloom.rl.cpe.scores import evaluate_scores
    from timeloom.rl.policy import Policy, load_policy
    from timeloom.rl.training.training import train, train_online

__all__ = ["Policy", "evaluate", "evaluate_scores", "load_policy", "train", "train_online"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Policy": "policy",
        "evaluate": "cpe.evaluation",
        "evaluate_scores": "cpe.scores",
        "load_policy": "policy",
        "train": "training.training",
        "train_online": "training.training",
    },
)
