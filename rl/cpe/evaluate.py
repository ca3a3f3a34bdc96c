"""`evaluate`: a policy against a baseline, on episodes that no model was fitted on.

It takes four steps: load the episodes (`data`), fit the nuisance models (`marginal`, `nuisance`,
`dynamics`), score each row (`scoring`), and infer estimates, intervals and a verdict (`estimators`,
`inference`). `explanation` adds what the policy does, and for whom.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from timeloom.pipeline.errors import DataError, UsageError, did_you_mean, listing
from timeloom.pipeline.formats.dataset import SPLITS, Dataset, Split
from timeloom.pipeline.settings import parse_settings
from timeloom.pipeline.storage.artifacts import claimed
from timeloom.pipeline.storage.location import PathLike
from timeloom.rl.cpe.data.discounting import Discounting
from timeloom.rl.cpe.data.horizon import Horizon, default_horizon
from timeloom.rl.cpe.data.row_sets import EVAL, SELECT, RowSet
from timeloom.rl.cpe.data_checks import check_actions, check_unseen, usable_rows
from timeloom.rl.cpe.explanation.explainer import Explainer
from timeloom.rl.cpe.inference.report_builder import build_report
from timeloom.rl.cpe.policies.failures import naming_rows
from timeloom.rl.cpe.policies.function import FunctionPolicy
from timeloom.rl.cpe.policies.loading import LoadedPolicy, PolicyLike, is_stored, load_targets, name_of
from timeloom.rl.cpe.policies.trained import limits_at_risk
from timeloom.rl.cpe.scoring.cross_fitting import join_folds, join_references
from timeloom.rl.cpe.scoring.held_out import HeldOutSplit
from timeloom.rl.cpe.scoring.nuisance_models import ACTION_KINDS, NuisanceCache
from timeloom.rl.cpe.scoring.policy_scores import PolicyScores, fit_and_score
from timeloom.rl.cpe.scoring.workers import Workers
from timeloom.rl.cpe.selection import CAUTIOUS, SCORE, SelectionMetric
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.report.guardrails import check_guardrails
from timeloom.rl.report.publishing import publish_report
from timeloom.rl.report.schema import Candidate, Report
from timeloom.rl.settings import TrainSettings
from timeloom.rl.tracking.commands import record_unwritten_page, tracked

Fold = tuple[NuisanceCache, HeldOutSplit]
"""Nuisance models, and rows that they were not fitted on."""

_DEFAULT_GAMMA: float = TrainSettings.model_fields["gamma"].default


@tracked("evaluate")
def evaluate(
    data: PathLike,
    model: PolicyLike | Sequence[PolicyLike],
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Estimate what `model` would have earned on the eval split of `data`. Returns the report.

    A `model`, and likewise a `baseline`, is a model's folder, an `.onnx` file, `constant:ACTION`, a function
    of a DataFrame of features, or `module:function`. Of several, only the best on the select split is
    evaluated. With an `output` folder it also writes report.json and report.html there. `settings` are those
    of `EvaluateSettings`.
    """
    return evaluate_with(nullcontext(), data, model, output, overwrite, settings)


def evaluate_with(
    pool: AbstractContextManager[Workers | None],
    data: PathLike,
    model: PolicyLike | Sequence[PolicyLike],
    output: PathLike | None,
    overwrite: bool,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """`evaluate`, with the rows scored by the `pool`'s workers. It is entered once the inputs are checked."""
    given: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not given:
        raise UsageError("evaluate takes the path of a model or another policy, and the list is empty")
    against = [] if (baseline := settings.get("baseline", "logged")) == "logged" else [baseline]
    inputs = [data, *filter(is_stored, given + against)]
    chosen = parse_settings(EvaluateSettings, settings | {"baseline": name_of(baseline)})
    with claimed(output, Report, overwrite, inputs):
        check_actions(dataset := Dataset.open(data), chosen.max_actions)
        policies = load_targets(given, dataset, chosen.policy.changes)
        baselines = load_targets(against, dataset)
        _check_policies(dataset, policies + baselines, chosen)
        _check_dataset(dataset, chosen, is_ranked=len(policies) > 1)
        discounting, why_this_horizon = _discounting(dataset, policies, baselines, chosen)
        cache = NuisanceCache(dataset, discounting, chosen)
        with pool as workers, naming_rows(dataset):
            best, candidates = _rank(cache, policies, workers) if len(policies) > 1 else (policies[0], [])
            report = _report(cache, [best, *baselines], candidates, workers)
        report = report.model_copy(update={"reasons": [*report.reasons, *why_this_horizon]})
        if output is None:
            record_unwritten_page(report, dataset.manifest, best.saved)
        return publish_report(report, output, overwrite, dataset.manifest, best.saved)


def _report(
    cache: NuisanceCache, policies: list[LoadedPolicy], candidates: list[Candidate], workers: Workers | None
) -> Report:
    """`policies` are the evaluated one, then any baseline."""
    dataset, manifest, settings = cache.dataset, cache.dataset.manifest, cache.settings

    # 1. Load the episodes that judge, without the rows that shaped or chose either policy.
    usable = usable_rows(dataset, policies, settings)
    folds: Iterable[Fold]
    if settings.split == "all":
        folds = _cross_fitted(cache, RowSet(("train", "eval") if candidates else SPLITS), workers)
    else:
        folds = [(cache, HeldOutSplit(dataset, EVAL, cache.discounting, usable.kept, workers))]

    # 2 and 3. For each policy, fit the nuisance models and score the rows.
    rows, by_fold, explainer = 0, list[list[PolicyScores]](), Explainer()
    for models, held_out in folds:
        rows += held_out.rows
        by_fold.append(_score_fold(models, held_out, policies, None if by_fold else explainer))
    scores = [join_folds(each) for each in zip(*by_fold, strict=True)]
    references = join_references([each[0] for each in by_fold], scores[0].outputs[0])

    # 4. Infer the estimates, their intervals and the verdict.
    outputs = scores[0].outputs
    theirs, against = (scores[1].outputs, policies[1].model_id) if policies[1:] else ([], "logged")
    has_constraints = bool((saved := policies[0].saved) and saved.manifest.budget)
    report = build_report(
        outputs, manifest.metrics, rows, settings, usable, theirs, against, references, has_constraints
    )
    caveats = ACTION_KINDS[manifest.actions.kind].caveats(outputs[0].episodes, rows)
    if candidates and settings.split == "all":
        caveats.append("The select split chose among the policies, so its rows are left out.")
    if has_constraints:
        caveats.append("The simple policies that it is held against need not keep its constraints.")
    metrics = report.model_dump(mode="json")["metrics"]
    guardrails = check_guardrails(metrics, settings.guardrails)
    at_risk = check_guardrails(metrics, limits_at_risk(saved) if saved else {})
    further = {
        "model_id": policies[0].model_id,
        "dataset_id": manifest.dataset_id,
        "ds_range": manifest.ds_range,
        "reasons": [*report.reasons, *caveats, *_assumptions(policies, scores)],
        "action_shares": scores[0].shares,
        "candidates": candidates,
        "guardrails": guardrails + [each for each in at_risk if each not in guardrails],
    }
    return explainer.explained(report.model_copy(update=further), usable.failed, has_constraints)


def _score_fold(
    cache: NuisanceCache, held_out: HeldOutSplit, policies: list[LoadedPolicy], explainer: Explainer | None
) -> list[PolicyScores]:
    baseline = policies[1].target if policies[1:] else None
    observe = partial(explainer.add_policy, cache=cache, baseline=baseline) if explainer else None
    found = [fit_and_score(cache, policies[0].target, held_out, True, observe)]
    if baseline:
        observe_baseline = explainer.add_baseline if explainer else None
        found.append(fit_and_score(cache, baseline, held_out, observe=observe_baseline))
    return found


def _cross_fitted(cache: NuisanceCache, rows: RowSet, workers: Workers | None) -> Iterator[Fold]:
    """Each half of the units, with models of the other half. Only one half's models are in memory."""
    halves = [
        (half, HeldOutSplit(cache.dataset, half, cache.discounting, None, workers)) for half in rows.folds()
    ]
    for (fitted, _), (_, held_out) in (halves[::-1], halves):
        yield NuisanceCache(cache.dataset, cache.discounting, cache.settings, fitted), held_out


def _assumptions(policies: list[LoadedPolicy], scores: list[PolicyScores]) -> Iterator[str]:
    for role, policy, found in zip(("policy", "baseline"), policies, scores, strict=False):
        if isinstance(policy.target, FunctionPolicy):
            yield f"The {role} {policy.name} is assumed to have seen none of the rows that judge it."
        if found.deferred:
            share = f"{100 * found.deferred:.3g}% of the rows"
            yield f"In {share} none of the {role}'s actions is allowed. There it takes the logger's choice."


def _rank(
    cache: NuisanceCache, policies: list[LoadedPolicy], workers: Workers | None
) -> tuple[LoadedPolicy, list[Candidate]]:
    """The policy with the best score on the select split, and all of them from best to worst."""
    folds: Iterable[Fold]
    if cache.settings.split == "all":  # The train split is to judge the winner, so no model of it may choose.
        folds = _cross_fitted(cache, SELECT, workers)
    else:
        folds = [(cache, HeldOutSplit(cache.dataset, SELECT, cache.discounting, None, workers))]
    by_fold = [
        [(found := metric.of_policy(each.target)).get(CAUTIOUS, found[SCORE]) for each in policies]
        for metric in (SelectionMetric(*fold, fits_values=True) for fold in folds)
    ]
    ranked = sorted(zip(policies, np.mean(by_fold, 0).tolist(), strict=True), key=lambda pair: -pair[1])
    return ranked[0][0], [
        Candidate(model=each.name, model_id=each.model_id, score=score, chosen=place == 0)
        for place, (each, score) in enumerate(ranked)
    ]


def _check_dataset(dataset: Dataset, settings: EvaluateSettings, is_ranked: bool) -> None:
    needed: list[Split] = ["train", "eval"] if settings.split == "eval" else []
    if is_ranked:
        needed.append("select")
    for split in needed:
        if not dataset.manifest.splits[split].rows:
            raise DataError(
                f"the {split} split of {dataset.folder} is empty. Prepare the dataset again, "
                f"with more episodes or another --{'select' if split == 'select' else 'eval'}-fraction."
            )
    metrics = dataset.manifest.metrics
    if unknown := [name for name in settings.guardrails if name not in metrics]:
        hint = did_you_mean(unknown[0], metrics) if metrics else "Log it in the column metrics."
        raise UsageError(f'a guardrail limits the metric "{unknown[0]}", which the dataset lacks. {hint}')


def _check_policies(dataset: Dataset, policies: list[LoadedPolicy], settings: EvaluateSettings) -> None:
    for each in policies if settings.q_model == "heads" else ():
        _check_heads(dataset, each)
    for model in (saved := [each.saved for each in policies if each.saved]):
        limits_at_risk(model)  # It refuses those that no report can check.
    ACTION_KINDS[dataset.manifest.actions.kind].check_request(dataset, saved, settings)
    if settings.split == "all":
        check_unseen(dataset, policies, settings)


def _check_heads(dataset: Dataset, policy: LoadedPolicy) -> None:
    if policy.saved is None or policy.saved.model.heads is None:
        raise UsageError(
            f"q_model is heads, but {policy.name} has no CPE heads. "
            "Train a model with --set cpe_heads=true, or leave q_model at fqe."
        )
    model, heads = policy.saved.model, f"the CPE heads of the model at {policy.name}"
    if model.settings.reward_boost:
        raise UsageError(
            f"{heads} learned boosted rewards, and a report is in logged ones. Leave q_model at fqe."
        )
    if model.task.actions.names != dataset.manifest.actions.names:
        raise UsageError(f"{heads} are of other actions than the dataset's. Leave q_model at fqe.")


def _discounting(
    dataset: Dataset, policies: list[LoadedPolicy], baselines: list[LoadedPolicy], settings: EvaluateSettings
) -> tuple[Discounting, tuple[str, ...]]:
    """The report's discount and horizon, and any reason for the latter. A rule takes the baseline's gamma."""
    trained = [each for each in policies if each.gamma is not None] or baselines
    gammas = {each.gamma for each in trained if each.gamma is not None} or {_DEFAULT_GAMMA}
    units = {each.time_unit for each in trained} or {None}
    if len(gammas) > 1 and settings.gamma is None:
        raise UsageError(
            f"the models were trained with the discounts {listing(sorted(gammas))}. "
            "Choose the one to compare them by with --gamma."
        )
    if len(units) > 1:
        raise UsageError(
            "the models were trained with different time units, so their returns cannot be ranked"
        )
    gamma, unit = gammas.pop() if settings.gamma is None else settings.gamma, units.pop()
    horizon = Horizon(settings.horizon) if settings.horizon else default_horizon(dataset, "eval", unit)
    return Discounting(gamma, horizon.length, unit), horizon.reasons
