"""Learning: the Petastorm loader, networks, trainers, counterfactual policy evaluation and serving."""

from timeloom.pipeline.exports import export_lazily

export_lazily(
    __name__,
    {
        "cpe.evaluate": ["evaluate"],
        "cpe.evaluate_scores": ["evaluate_scores"],
        "models.policy": ["Policy", "load_policy"],
        "models.reward_model": ["RewardModel"],
        "models.world_model": ["WorldModel"],
        "monitoring.alerts": ["AlertError"],
        "monitoring.monitor": ["monitor"],
        "serving.exporting": ["export"],
        "serving.gate": ["RefusedError"],
        "serving.predictor": ["Decision", "Predictor"],
        "training.budgets.budget": ["UnmetConstraintsError"],
        "training.train": ["train", "train_online"],
    },
)
