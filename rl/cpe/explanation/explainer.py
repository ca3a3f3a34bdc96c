"""Gathers the explanation while a policy's scored rows are in memory, and adds it to the report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from timeloom.pipeline.progress import log
from timeloom.rl.cpe.checks import FailedCheck
from timeloom.rl.cpe.explanation.drivers import find_drivers
from timeloom.rl.cpe.explanation.exploration import ExplorationCurve, PolicySample
from timeloom.rl.cpe.explanation.segments import Segmentation
from timeloom.rl.cpe.policies.failures import PolicyError
from timeloom.rl.cpe.policies.target import TargetPolicy
from timeloom.rl.cpe.policies.trained import ModelPolicy, is_exploring
from timeloom.rl.cpe.scoring.nuisance_models import NuisanceCache
from timeloom.rl.cpe.scoring.policy_scores import ScoredPolicy
from timeloom.rl.report.schema import Driver, Exploration, Report
from timeloom.rl.report.wording import losing_segments, no_exploration
from timeloom.rl.torch_state import isolated_torch


class Explainer:
    """It looks at the first fold alone. With more, that fold's rules come from rows that judge the others."""

    def __init__(self) -> None:
        self._unexplained: dict[str, str] = {}
        self._drivers: tuple[list[Driver], list[Driver]] = [], []
        self._segmentation: Segmentation | None = None
        self._curve: ExplorationCurve | None = None
        self._exploration = Exploration(explores=True)
        self._setting: str | None = None
        """The setting of `policy` by which it could explore, if it is a model."""

    def add_policy(self, scored: ScoredPolicy, cache: NuisanceCache, baseline: TargetPolicy | None) -> None:
        nuisance, policy, settings = scored.nuisance, scored.policy, cache.settings
        kind, sample = nuisance.kind, None
        with self._part("exploration", settings.seed):
            sample = PolicySample(nuisance, policy) if kind.has_choices else None
            self._note_exploration(scored, sample)
        if not settings.explain:
            self._unexplained = dict.fromkeys(("drivers", "segments", "exploration"), "explain is false")
            return
        log.info("Explaining the policy")
        with self._part("drivers", settings.seed):
            self._drivers = find_drivers(kind, policy, nuisance.raw, settings.seed)
        with self._part("segments", settings.seed):
            self._segmentation = Segmentation(
                scored, baseline if baseline and cache(baseline) is nuisance else None
            )
        with self._part("exploration", settings.seed):
            if sample and sample.can_vary:
                self._curve = ExplorationCurve(scored, sample)
            elif sample:
                self._unexplained["exploration"] = "the policy prefers no action to another"
            elif not kind.has_choices:
                self._unexplained["exploration"] = (
                    f"for {kind.actions.kind} actions each level needs its own estimate: evaluate with "
                    f"--set policy.{_setting(scored)}=0.1"
                )

    def add_baseline(self, scored: ScoredPolicy) -> None:
        if self._segmentation:
            with self._part("segments", scored.nuisance.settings.seed):
                self._segmentation.add_baseline(scored)

    def explained(self, report: Report, failed: Sequence[FailedCheck], has_constraints: bool) -> Report:
        """`failed` are the checks of the data."""
        with np.errstate(all="ignore"):
            segments = self._segmentation.segments(report, failed) if self._segmentation else []
            levels = self._curve.levels(report) if self._curve else []
        report = report.model_copy(update={"segments": segments})
        warning, reasons = losing_segments(report), list(report.reasons)
        if warning:
            reasons.insert(1 + bool(report.caution), warning)
        if not self._exploration.explores:
            reasons.append(no_exploration(self._setting, has_constraints))
        further = {
            "drivers": self._drivers[0],
            "action_drivers": self._drivers[1],
            "segment_warning": warning,
            "exploration": self._exploration.model_copy(update={"levels": levels}),
            "unexplained": report.unexplained | self._unexplained,
            "reasons": reasons,
        }
        return report.model_copy(update=further)

    def _note_exploration(self, scored: ScoredPolicy, sample: PolicySample | None) -> None:
        policy = scored.policy
        if sample:
            self._exploration = Exploration(explores=sample.explores, epsilon=sample.epsilon)
        elif isinstance(policy, ModelPolicy):
            own = policy.model.settings.policy
            epsilon = own.epsilon if scored.nuisance.kind.actions.slates else None
            self._exploration = Exploration(explores=is_exploring(own), epsilon=epsilon)
        else:
            self._exploration = Exploration(explores=policy.noise > 0)
        self._setting = _setting(scored) if isinstance(policy, ModelPolicy) else None

    @contextmanager
    def _part(self, name: str, seed: int) -> Iterator[None]:
        """No part draws from the verdict's random numbers, or costs the user the verdict."""
        try:
            with isolated_torch(seed, 1, torch.device("cpu")), torch.no_grad(), np.errstate(all="ignore"):
                yield
        except PolicyError as error:  # It need not know states that mix two rows.
            self._unexplained[name] = f"in a state that was not judged, the policy {error}"


def _setting(scored: ScoredPolicy) -> str:
    return "noise" if scored.nuisance.kind.actions.kind == "continuous" else "epsilon"
