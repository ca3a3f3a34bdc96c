"""Learning: the Petastorm loader, networks, trainers, counterfactual policy evaluation and serving."""

from typing import TYPE_CHECKING

from timeloom.pipeline.exports import lazy_exports

if TYPE_CHECKING:
    from timeloom.rl.cpe.evaluation import evaluate
    from timeloom.rl.cpe.scores import evaluate_scores
    from timeloom.rl.policy import Policy, load_policy
    from timeloom.rl.reward_model import RewardModel
    from timeloom.rl.serving.exporting import export
    from timeloom.rl.serving.gate import RefusedError
    from timeloom.rl.serving.predictor import Decision, Predictor
    from timeloom.rl.training.training import train, train_online
    from timeloom.rl.world_model import WorldModel

__all__ = [
    "Decision",
    "Policy",
    "Predictor",
    "RefusedError",
    "RewardModel",
    "WorldModel",
    "evaluate",
    "evaluate_scores",
    "export",
    "load_policy",
    "train",
    "train_online",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Decision": "serving.predictor",
        "Policy": "policy",
        "Predictor": "serving.predictor",
        "RefusedError": "serving.gate",
        "RewardModel": "reward_model",
        "WorldModel": "world_model",
        "evaluate": "cpe.evaluation",
        "evaluate_scores": "cpe.scores",
        "export": "serving.exporting",
        "load_policy": "policy",
        "train": "training.training",
        "train_online": "training.training",
    },
)
