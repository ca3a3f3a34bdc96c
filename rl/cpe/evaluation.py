"""`evaluate`: a trained policy against the logged one, on episodes that no model was fitted on."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from timeloom.pipeline.artifacts import check_output
from timeloom.pipeline.dataset import Dataset
from timeloom.pipeline.errors import DataError, UsageError, did_you_mean
from timeloom.pipeline.progress import progress
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage import PathLike
from timeloom.rl.batch import Batch
from timeloom.rl.cpe.behaviour import fit_behaviour
from timeloom.rl.cpe.clock import Clock, Floats
from timeloom.rl.cpe.ensemble import Ensemble
from timeloom.rl.cpe.episodes import Episodes, Fit, Scores
from timeloom.rl.cpe.estimators import Statistic, bellman_errors, episode_mean, row_mean
from timeloom.rl.cpe.fqe import fit_values
from timeloom.rl.cpe.intervals import Bootstrap
from timeloom.rl.cpe.page import Page, Predictor, read_episodes, score_split
from timeloom.rl.cpe.reliability import MAX_UNSEEN_SHARE
from timeloom.rl.cpe.report import Report, build_report, publish_report
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.cpe.situations import read_transitions
from timeloom.rl.cpe.transitions import Transitions
from timeloom.rl.model import Model
from timeloom.rl.model_files import SavedModel, load_model
from timeloom.rl.serving.guardrails import judge_guardrails
from timeloom.rl.task import Task
from timeloom.rl.training.torch_state import isolated_torch

_LESSER_FIT = 8
"""Fits that need not carry values along episodes take this many times fewer steps."""


@dataclass(frozen=True)
class _Model:
    predict: Predictor
    fits: dict[int, Fit]
    """For each output that it predicts."""


def evaluate(
    data: PathLike,
    model: PathLike,
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Estimate what `model` would have earned on the eval split of `data`. Returns the report.

    With an `output` folder it also writes report.json there. `settings` are those of `EvaluateSettings`.
    """
    chosen = parse_settings(EvaluateSettings, settings)
    if isinstance(model, list) and len(model) == 1:
        model = model[0]
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"evaluate takes the path of one model, not a {type(model).__name__}")
    if output is not None:
        check_output(output, Report, overwrite)
    dataset, saved = Dataset.open(data), load_model(model)
    manifest = dataset.manifest
    _check_inputs(dataset, saved, chosen)
    time_limit = manifest.environment.time_limit if manifest.environment else None
    clock = _clock(saved, chosen, time_limit)
    with isolated_torch(chosen.seed, 1, torch.device("cpu")):
        order, episodes = read_episodes(dataset, "eval", clock)
        train = read_transitions(dataset, saved.model, clock, chosen.fit_memory_mb * 2**20)
        models, behaviour = _fit_models(train, episodes, saved.model, manifest.metrics, chosen)
        predictors = {name: each.predict for name, each in models.items()}
        page = score_split(dataset, "eval", saved.model, order, episodes, predictors, behaviour)
    bootstrap = Bootstrap(episodes, chosen.seed)
    extremes = torch.stack(train.rewards.aminmax(dim=0), 1).tolist()
    reward, *metrics = (
        replace(_scores(page, models, index, bootstrap), other_rewards=tuple(seen))
        for index, seen in enumerate(extremes)
    )
    by_name = dict(zip(manifest.metrics, metrics, strict=True))
    report = build_report(reward, by_name, manifest.splits["eval"].rows, chosen)
    further = {
        "model_id": saved.model_id,
        "dataset_id": manifest.dataset_id,
        "ds_range": manifest.ds_range,
        "guardrails": judge_guardrails(report.model_dump(mode="json")["metrics"], chosen.guardrails),
    }
    return publish_report(report.model_copy(update=further), output, overwrite, manifest, saved)


def _check_inputs(dataset: Dataset, saved: SavedModel, settings: EvaluateSettings) -> None:
    saved.model.task.check_fits(Task.of_dataset(dataset.manifest), f"the dataset at {dataset.folder}")
    for split in ("train", "eval"):
        if not dataset.manifest.splits[split].rows:
            raise DataError(
                f"the {split} split of {dataset.folder} is empty. "
                "Prepare the dataset again, with more episodes or another --eval-fraction."
            )
    metrics = dataset.manifest.metrics
    if unknown := [name for name in settings.guardrails if name not in metrics]:
        hint = did_you_mean(unknown[0], metrics) if metrics else "Log it in the column metrics."
        raise UsageError(f'a guardrail limits the metric "{unknown[0]}", which the dataset lacks. {hint}')
    if settings.q_model == "heads" and saved.model.heads is None:
        raise UsageError(
            f"q_model is heads, but the model at {saved.folder} has no CPE heads. "
            "Train it with --set cpe_heads=true, or leave q_model at fqe."
        )


def _clock(saved: SavedModel, settings: EvaluateSettings, time_limit: int | None) -> Clock:
    gamma = saved.manifest.gamma if settings.gamma is None else settings.gamma
    unit = saved.manifest.time_unit
    whole_episode = None if time_limit is None else int(np.ceil(time_limit / (unit or 1)))
    return Clock(gamma, settings.horizon or whole_episode, unit)


def _fit_models(
    train: Transitions, episodes: Episodes, model: Model, metrics: tuple[str, ...], settings: EvaluateSettings
) -> tuple[dict[str, _Model], Ensemble | None]:
    """Models of the target's "value", of the "reward", of the "logger"'s own value, and of its choices."""
    clock, full, few = episodes.clock, settings.fit_steps, max(1, settings.fit_steps // _LESSER_FIT)
    plan = {"value": (clock, full), "reward": (Clock(0, 1), few)} if settings.q_model == "fqe" else {}
    if episodes.unseen_steps.any():
        matters = episodes.unseen_steps.mean() > MAX_UNSEEN_SHARE * episodes.steps_left(0)
        plan["logger"] = (clock, full if matters else few)
    has_choices = model.task.actions.kind != "continuous"
    total = sum(steps for _, steps in plan.values()) + few * has_choices
    models = _heads(model, metrics) if settings.q_model == "heads" else {}
    with progress("Fitting the evaluation models", total) as advance:
        shared: dict[str, Any] = {"width": settings.fit_width, "seed": settings.seed, "advance": advance}
        for name, (its_clock, steps) in plan.items():
            fitted = fit_values(train, its_clock, steps=steps, of_logger=name == "logger", **shared)
            models[name] = _Model(fitted.predict, dict(enumerate(fitted.fits)))
        return models, fit_behaviour(train, steps=few, **shared) if has_choices else None


def _heads(model: Model, metrics: tuple[str, ...]) -> dict[str, _Model]:
    names = ("reward", *metrics)
    scored = model.cpe_heads(torch.full((1, model.states.raw_width), torch.nan))
    doubt = "the model's own CPE heads take no account of the horizon, and their error is unknown"
    fits = {output: Fit(0, doubt) for output, name in enumerate(names) if name in scored}

    def head(which: int) -> _Model:
        def predict(batch: Batch, *_: object) -> torch.Tensor:
            found = model.cpe_heads(batch.state)
            return torch.stack([found.get(name, found["reward"])[which] for name in names], -1)

        return _Model(predict, fits)

    return {"reward": head(0), "value": head(1)}


def _scores(page: Page, models: dict[str, _Model], output: int, bootstrap: Bootstrap) -> Scores:
    episodes = page.episodes
    scores = Scores(episodes, page.outcomes[:, output])
    if output not in models["value"].fits:
        return scores
    q_logged, reward_logged = (page.at_logged[name][:, output] for name in ("value", "reward"))

    def rest(name: str) -> Floats:
        """What follows a last row is its value less its own reward. That needs no next state."""
        return np.asarray(page.at_logged[name][episodes.last, output] - reward_logged[episodes.last])

    scores = replace(
        scores,
        q_logged=q_logged,
        v_target=page.under_policy["value"][:, output],
        reward_logged=reward_logged,
        reward_target=page.under_policy["reward"][:, output],
        rest_target=rest("value"),
    )
    if "logger" in models:
        scores = replace(scores, rest_logged=rest("logger"), logged_fit=models["logger"].fits[output])

    def checked(name: str, error: Statistic) -> Fit:
        """The policy and these models share their training rows, so only held-out ones show a shared luck."""
        fit, held_out = models[name].fits[output], np.nan_to_num(bootstrap(error).interval())
        return replace(fit, margin=float(np.hypot(fit.margin, np.abs(held_out).max())))

    weights = page.step_weights
    return replace(
        scores,
        value_fit=checked("value", episode_mean(episodes, episodes.total(weights * bellman_errors(scores)))),
        reward_fit=checked("reward", row_mean(episodes, weights * (scores.reward - reward_logged))),
    )
