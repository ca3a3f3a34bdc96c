"""Checks of a dataset, and of a model's history with it, that can withhold a verdict."""

from dataclasses import replace

from timeloom.pipeline.errors import UsageError
from timeloom.pipeline.formats.dataset import SPLITS, Dataset
from timeloom.pipeline.leakage.detection import find_leak
from timeloom.rl.cpe.actions.equal_candidates import find_equal_candidates
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.inference.usable_rows import UsableRows, choose_holdout, learned_leaks
from timeloom.rl.cpe.policies.loading import LoadedPolicy
from timeloom.rl.cpe.settings import EvaluateSettings
from timeloom.rl.provenance.datasets import EvalSplit

_SPLIT_USERS = FailedCheck(
    "split_users",
    "The dataset was prepared by a release that put one user's rows on both sides of the split, and counted "
    "them as independent. Prepare it again.",
    ("better",),
)
_REDISTRIBUTED = FailedCheck(
    "redistributed",
    "The dataset's rewards were redistributed by a model, whose errors a policy can exploit. Evaluate on the "
    "dataset of the original log.",
    ("better", "worse"),
)


def usable_rows(dataset: Dataset, policies: list[LoadedPolicy], settings: EvaluateSettings) -> UsableRows:
    """The judged rows that shaped none of `policies`: the evaluated one, then any baseline."""
    if settings.trust_holdout:
        found = UsableRows()
    elif settings.split == "all":  # `check_unseen` has passed.
        found = UsableRows(failed=(_SPLIT_USERS,) * EvalSplit(dataset).splits_users())
    else:
        found = _unseen_rows(dataset, policies)
    return replace(found, failed=(*found.failed, *_check_data(dataset, policies[0], settings)))


def check_unseen(dataset: Dataset, policies: list[LoadedPolicy], settings: EvaluateSettings) -> None:
    """For `split=all`: refuse a policy that has seen any row of the log, or may have."""
    log = EvalSplit(dataset, SPLITS)
    for policy in policies:
        refusal = f"split=all judges on every row of {dataset.folder}, and {policy.name}"
        if any(each.dataset_id == dataset.manifest.dataset_id for each in policy.provenance):
            raise UsageError(f"{refusal} was trained on this dataset. Leave split at eval.")
        for found in (
            [] if settings.trust_holdout else log.overlaps(policy.provenance, policy.target.features)
        ):
            if rows := int((found.seen | found.unknown).sum()):
                why = (
                    "it was trained on the same episodes or users" if found.seen.any() else found.why_unknown
                )
                raise UsageError(
                    f"{refusal} may have seen {rows:,} of them: {why}. Leave split at eval, or evaluate on "
                    "days after its last. If it saw none of them, set trust_holdout=true."
                )


def _unseen_rows(dataset: Dataset, policies: list[LoadedPolicy]) -> UsableRows:
    split = EvalSplit(dataset)
    overlaps = [split.overlaps(each.provenance, each.target.features) for each in policies]
    place = dataset.folder / "eval"
    found = choose_holdout(split.origins.unit, place, *overlaps) if any(overlaps) else UsableRows()
    return replace(found, failed=(*found.failed, _SPLIT_USERS)) if split.splits_users() else found


def _check_data(dataset: Dataset, policy: LoadedPolicy, settings: EvaluateSettings) -> list[FailedCheck]:
    manifest, found = dataset.manifest, []
    if biased := manifest.problem("biased_quarantine"):
        found.append(FailedCheck("biased_quarantine", _sentence(biased["message"])))
    # The metric shows it where the timeline's manifest was lost, or the dataset is of format version 1.
    if (manifest.is_redistributed or "logged_reward" in manifest.metrics) and not manifest.config.get(
        "reward_expression"
    ):
        found.append(_REDISTRIBUTED)
    if leak := find_leak(manifest, [file for split in SPLITS for file in dataset.files(split)]):
        if settings.trust_features:
            found.append(FailedCheck("leak", _sentence(leak.reason)))
        else:
            override = " To go on all the same, set trust_features=true."
            found.append(FailedCheck("leak", _sentence(leak.message) + override, ("better",)))
    elif not settings.trust_features:
        found += learned_leaks(policy.provenance)
    if remark := find_equal_candidates(dataset).remark:
        found.append(replace(remark, bars=()) if settings.trust_probabilities else remark)
    return found


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


def check_actions(dataset: Dataset, most: int, setting: str = "max_actions") -> None:
    if (count := len(dataset.manifest.actions.names)) > most:
        raise UsageError(
            f"{dataset.folder} has {count:,} actions, and the limit is {most:,}: every row is scored under "
            f"every action. To wait for that, give --set {setting}={count}. Or log the few candidates of "
            "each decision as possible_actions, each described by its features."
        )
