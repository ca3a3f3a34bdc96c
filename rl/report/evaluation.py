"""report.html: the values and charts that `templates/report.html.jinja` lays out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from markupsafe import Markup

from timeloom.pipeline.formats.dataset import DatasetManifest
from timeloom.rl.report import wording
from timeloom.rl.report.charts import BLUE, DARK, GREY, ErrorBar, bar_chart, frontier_chart, interval_chart
from timeloom.rl.report.curves import CURVES_FILE, curve_chart, read_curves
from timeloom.rl.report.rendering import render
from timeloom.rl.report.schema import ActionShare, Estimate, Report, WeightBin

if TYPE_CHECKING:
    from timeloom.rl.models.files import SavedModel

MAX_ACTIONS = 20


def report_html(
    report: Report, dataset: DatasetManifest | None = None, model: "SavedModel | None" = None
) -> bytes:
    """The report as a self-contained page. A score table has no `dataset`, and only a folder is a `model`."""
    per_step = {name: each for name, each in report.estimates.items() if name.startswith("step_")}
    curves = {}
    if model and CURVES_FILE in model.manifest.files:
        curves = read_curves((model.folder / CURVES_FILE).read())
    return render(
        "report",
        report=report,
        dataset=dataset,
        model=model and model.manifest,
        lift=_lift(report),
        sentence=wording.plain_verdict(report),
        has_own_baseline=wording.has_own_baseline(report),
        reasons=wording.further_reasons(report),
        references=wording.named_references(report),
        experiment=wording.experiment(report),
        main_actions=wording.main_actions,
        as_gain=partial(wording.gain, report),
        per_step=per_step,
        per_episode={name: each for name, each in report.estimates.items() if name not in per_step},
        curves=curves,
        configs={
            "evaluate": report.config,
            "thresholds": report.thresholds,
            "train": model and {"policy": model.manifest.policy.model_dump(), **model.manifest.config},
            "prepare": dataset and dataset.config,
        },
        estimates_chart=_estimates_chart,
        actions_chart=_actions_chart,
        weights_chart=_weights_chart,
        curve_chart=curve_chart,
        frontier_chart=frontier_chart,
    ).encode()


def _lift(report: Report) -> float | None:
    """The difference as a percentage of the baseline's value, if that is clearly positive."""
    scale, change = wording.baseline_scale(report), report.difference
    return round(100 * change.value / scale, 1) if scale and change and change.value is not None else None


def _estimates_chart(
    title: str, estimates: Mapping[str, Estimate], headline: str | None, baseline: float | None
) -> Markup:
    bars = []
    for name, each in estimates.items():
        colour = BLUE if name == headline else DARK if each.reliable else GREY
        bars.append(ErrorBar(name, each.value, each.lower, each.upper, colour, each.reliable))
    return interval_chart(title, bars, baseline)


def _actions_chart(shares: Sequence[ActionShare]) -> Markup:
    title = "Share of each action in the logged states"
    if len(shares) > MAX_ACTIONS:
        title = f"The {MAX_ACTIONS} most frequent actions in the logged states"
        shares = sorted(shares, key=lambda each: -max(each.logged, each.target))[:MAX_ACTIONS]
    series = {"logged": [each.logged for each in shares], "new": [each.target for each in shares]}
    return bar_chart(title, [each.action for each in shares], series)


def _weights_chart(bins: Sequence[WeightBin]) -> Markup:
    labels, shares = [_bin_label(each.low, each.high) for each in bins], [each.share for each in bins]
    return bar_chart("Rows by new over logged probability", labels, {"rows": shares})


def _bin_label(low: float, high: float | None) -> str:
    if high is None:
        return f"above {low:.3g}"
    return f"{low:.3g} to {high:.3g}" if high > low else f"{low:.3g}"
