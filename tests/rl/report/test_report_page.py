"""report.html as `evaluate` writes it, and as a browser shows it."""

import json

import numpy as np
import pyarrow as pa
import pytest

from timeloom.jobs.cli.summaries import print_summary
from timeloom.pipeline.formats.dataset import Actions
from timeloom.pipeline.formats.feature import Feature
from timeloom.rl import evaluate, evaluate_scores, train
from timeloom.rl.cpe.estimators.registry import ESTIMATORS
from timeloom.rl.report.evaluation import report_html
from timeloom.rl.report.schema import Candidate, Report
from timeloom.rl.report.wording import plain_verdict

SCRIPT = "<script>document.title='run'</script>"
IMAGE = '"><img src=x onerror=alert(1)>'
LONG = "no_place_to_break_" * 12
ACTIONS = ("$5 or $10", "</svg><b>", LONG)


@pytest.fixture(scope="module")
def trained(make_dataset, tmp_path_factory):
    """The report of a bandit whose second action pays, and whose every name is awkward."""
    random, rows, folder = np.random.default_rng(0), 600, tmp_path_factory.mktemp("run")
    action = random.integers(3, size=rows)
    columns = {
        "state": random.normal(size=(rows, 2)),
        "action": action,
        "reward": (action == 1) * 1.0,
        "action_probability": np.full(rows, 1 / 3),
        "metrics": (action[:, None] == 1) * 1.0,
    }
    example = {"mdp_id": IMAGE, "sequence_number": 1, "detail": LONG}
    dataset = make_dataset(
        columns,
        splits=("train", "select", "eval"),
        actions=Actions(kind="discrete", names=ACTIONS),
        features=[Feature(id=id, name=name, type="untouched") for id, name in enumerate([SCRIPT, LONG])],
        metrics=[IMAGE],
        audit={"problems": [{"severity": "warning", "message": f"see {SCRIPT}", "examples": [example]}]},
        config={"features": [SCRIPT], "file": "s3://user:secret@bucket/key"},
    )
    train(dataset, folder / "model", algorithm="dqn", steps=100, learning_rate=0.01, log_every=10)
    guardrails = {IMAGE: {"max_rise": "1%"}}
    evaluate(dataset, folder / "model", folder / "report", fit_steps=20, guardrails=guardrails)
    return folder / "report"


def scored(folder, rewards, target):
    """400 one-step episodes from a fair coin, and a policy that takes heads with the probability `target`."""
    table = {
        "mdp_id": list(map(str, range(400))),
        "sequence_number": [0] * 400,
        "reward": rewards * 200,
        "action_probability": [0.5] * 400,
        "target_probability": [target, 1 - target] * 200,
    }
    evaluate_scores(pa.table(table), output=folder, gamma=1)
    return folder


@pytest.fixture
def show(browser):
    """Opens a report, by default unfolded. It may ask for no other file, and raise no complaint."""
    pages, noise = [], []

    def open_page(folder, width=1200, unfolded=True):
        page, url = (
            browser.new_page(viewport={"width": width, "height": 800}),
            (folder / "report.html").as_uri(),
        )
        pages.append(page)
        page.context.set_offline(True)
        page.on("request", lambda request: request.url == url or noise.append(request.url))
        page.on("console", lambda message: noise.append(message.text))
        page.goto(url)
        if unfolded:
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert noise == []


def test_the_page_is_part_of_the_report_and_holds_no_password(trained):
    content = (trained / "report.html").read_bytes()
    assert json.loads((trained / "report.json").read_text())["files"]["report.html"] == len(content)
    assert b"<script" not in content
    assert b"secret" not in content


def test_the_verdict_comes_first_and_then_its_evidence(show, trained):
    page = show(trained)

    assert page.inner_text("body").startswith("The new policy is better than the logged policy:")
    assert f"A guardrail on {IMAGE} bars publishing it." in page.inner_text("header")
    sections = ["Metrics", "Estimates", "Overlap with the log", "Training", "Data", "Config"]
    assert page.locator("h2").all_inner_texts()[-6:] == sections
    for name in ("Estimates", "Overlap with the log", "Training"):
        assert page.locator(f"section:has(h2:text-is('{name}')) svg").first.bounding_box()["height"] > 50
    for name, estimate in json.loads((trained / "report.json").read_text())["estimates"].items():
        cells = page.locator(f"tr:has(td:first-child:text-matches('^{name} ')) td").all_inner_texts()
        if estimate["value"] is not None:
            assert float(cells[1].replace("\u2212", "-")) == pytest.approx(estimate["value"], rel=1e-3)
        assert cells[3].startswith("unreliable") != estimate["reliable"]


def test_names_stay_text(show, trained):
    page = show(trained)

    assert page.locator("script, img, b").count() == 0
    assert page.title() == "Timeloom report: better"
    assert {SCRIPT, IMAGE, *ACTIONS} <= set(page.locator("td").all_inner_texts())
    assert set(ACTIONS[:2]) <= set(page.locator("svg text").all_text_contents())


@pytest.mark.parametrize("width", [320, 700, 1400])
def test_nothing_scrolls_sideways_and_charts_stay_legible(show, trained, width):
    page = show(trained, width)

    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .table").evaluate_all(too_wide) == 0
    heights = page.locator("svg text").evaluate_all("all => all.map(t => t.getBoundingClientRect().height)")
    assert min(heights) >= 8


@pytest.mark.parametrize(
    ("rewards", "target", "sentence", "figures"),
    [
        (
            [3, 1],
            0.9,
            "better than the logged policy:\nit earns about 40.0% more per decision",
            ["2", "2.8", "+0.8 (+40%)"],
        ),
        (
            [-3, -1],
            0.9,
            "worse than the logged policy:\nit earns about 0.8 less per decision",
            ["-2", "-2.8", "-0.8"],
        ),
        ([1, -1], 0.5, "This log cannot tell whether the new policy is better than", ["0", "0", "0"]),
    ],
)
def test_a_score_table_has_a_page_with_a_ratio_only_to_a_positive_value(
    show, tmp_path, rewards, target, sentence, figures
):
    page = show(scored(tmp_path / "report", rewards, target))

    assert sentence in page.inner_text("h1")
    assert [
        each.replace("\u2212", "-") for each in page.locator(".tiles strong").all_inner_texts()
    ] == figures
    assert page.locator("summary h2").all_inner_texts() == ["Estimates", "Overlap with the log", "Config"]


def test_a_report_without_a_headline_quotes_no_figure(show, trained, tmp_path):
    changes = {
        "verdict": "inconclusive",
        "config": {"baseline": "old/model"},
        "candidates": [Candidate(model=IMAGE, model_id="a1", score=0.5, chosen=True)],
        **dict.fromkeys(("headline", "baseline", "difference")),
    }
    report = Report.model_validate_json((trained / "report.json").read_text()).model_copy(update=changes)
    (tmp_path / "report.html").write_bytes(report_html(report))

    page = show(tmp_path)

    assert page.inner_text("h1").endswith("better than the baseline.")
    assert page.locator(".tiles strong").all_inner_texts()[1:] == ["Unknown"] * 3
    assert page.locator("tr:has-text('chosen') td").all_inner_texts() == [IMAGE, "a1", "0.5", "chosen"]


@pytest.mark.parametrize(("estimator", "is_a_model"), [("wdr", False), ("dm", True), ("model_based", True)])
def test_a_verdict_that_rests_on_a_model_says_so(tmp_path, estimator, is_a_model):
    report = Report.model_validate_json((scored(tmp_path / "r", [3, 1], 0.9) / "report.json").read_text())
    is_model_only = ESTIMATORS[estimator].rests_on == "model"
    headline = report.headline.model_copy(update={"estimator": estimator, "is_model_only": is_model_only})

    header, _ = report_html(report.model_copy(update={"headline": headline})).split(b"</header>")

    assert (b"comes from a fitted model" in header) == is_a_model


def test_the_page_describes_each_estimator_and_lists_the_thresholds(show, trained):
    page, report = show(trained), json.loads((trained / "report.json").read_text())

    descriptions = page.locator("section:has(h2:text-is('Estimates')) td .note").all_inner_texts()
    assert len(descriptions) == len(report["estimates"])
    assert all(descriptions)
    assert page.locator("details details:has-text('thresholds') dt").all_inner_texts() == list(
        report["thresholds"]
    )


CAUTION = f'The policy adds nothing that this log can show over always taking "{IMAGE}".'


@pytest.fixture
def referenced(trained):
    """A rule that gains 0.5 on 2 over 14 decisions, and no more than one constant action does."""
    stored = json.loads((trained / "report.json").read_text())
    constant = {"action": IMAGE, "difference": {"value": 0.01, "lower": -0.02, "upper": 0.04}}
    return stored | {
        "model_id": "rules:by_plan",
        "horizon": 14,
        "baseline": {"estimator": "logged", "value": 2, "lower": 1.9, "upper": 2.1},
        "difference": {"value": 0.5, "lower": 0.3, "upper": 0.7, "parts": {"fit": 0.04, "sampling": 0.16}},
        "references": {
            "best_constant": constant | {"verdict": "inconclusive", "reason": LONG},
            "logged_without_exploration": {"difference": None, "verdict": "inconclusive", "reason": SCRIPT},
        },
        "reasons": ["It is above 0.", CAUTION],
        "caution": CAUTION,
    }


def test_the_references_are_in_view_and_the_estimators_are_folded(show, referenced, tmp_path):
    (tmp_path / "report.html").write_bytes(report_html(Report.model_validate(referenced)))

    page = show(tmp_path, width=320, unfolded=False)

    visible = page.inner_text("body")
    order = ["25.0% more over 14 decisions (95% interval +15.0% to +35.0%)", CAUTION, "is rules:by_plan."]
    order += [f'Always taking "{IMAGE}"', "no reliable estimate", "Sampling", "Fit", "Estimates"]
    assert sorted(order, key=visible.index) == order
    assert visible.count(CAUTION) == 1
    assert "95% intervals, and the dashed one" not in visible
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.click("summary:has-text('Estimates')")
    assert page.locator("svg").first.is_visible()


def test_the_summary_has_the_caution_and_the_references(referenced, capsys):
    print_summary("evaluate", referenced)

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:4] == [CAUTION, "It is above 0."]
    assert f'Always taking "{IMAGE}" 0.01 (-0.02 to 0.04) inconclusive' in lines


@pytest.fixture(scope="module")
def explained(make_dataset, tmp_path_factory):
    """A rule that reads one feature. Each of its actions gains on some users, and loses on the others."""
    random, rows = np.random.default_rng(0), 2400
    kind, flag, action = random.integers([[3], [2], [2]], size=(3, rows))
    reward = 3 + action * np.where(kind == 0, -2, 3) + random.normal(0, 0.5, rows)
    dataset = make_dataset(
        {"state": np.column_stack([kind, flag]), "action": action, "reward": reward}
        | {"action_probability": np.full(rows, 0.5)},
        splits=("train", "eval"),
        actions=Actions(kind="discrete", names=ACTIONS[1:]),
        features=[
            Feature(id=0, name=LONG, type="untouched", categories={IMAGE: 0, "b": 1, "c": 2}),
            Feature(id=1, name=SCRIPT, type="binary"),
        ],
    )
    folder = tmp_path_factory.mktemp("explained")
    return folder, evaluate(
        dataset, lambda frame: np.where(frame[SCRIPT] == 1, LONG, ACTIONS[1]), folder, fit_steps=5
    )


@pytest.mark.parametrize("width", [320, 700, 1400])
def test_the_page_says_who_gets_what_and_who_loses(show, explained, width):
    folder, report = explained
    page = show(folder, width, unfolded=False)

    assert page.inner_text("header .caution.bad") == report["segment_warning"]
    assert f"{SCRIPT} = 0" in report["segment_warning"]
    assert "The policy does not explore" in page.inner_text("header")
    rows = page.locator("#explanation table").first.locator("tbody tr").all()
    assert len(rows) == len(report["segments"]) == 4
    for row, segment in zip(rows, report["segments"], strict=True):
        rule, share, logged, new, change, outcome = row.locator("td").all_inner_texts()
        assert (rule.splitlines()[0], share) == (segment["rule"], f"{segment['share']:.1%}")
        assert all(name in logged for name in ACTIONS[1:])
        assert new.strip() == f"{LONG if f'{SCRIPT} = 1' in rule else ACTIONS[1]} 100%"
        shown = float(change.split()[0].replace("\u2212", "-"))
        assert shown == pytest.approx(segment["difference"]["value"], rel=1e-3)
        assert outcome == ("gains" if shown > 0 else "loses")
    assert page.locator("#explanation table").last.locator("td").first.inner_text() == SCRIPT
    levels = [each.split() for each in page.locator("#launch td:first-child").all_inner_texts()]
    assert levels[:3] == [["0", "evaluated"], ["0.01"], ["0.02"]]
    assert page.locator("script, img, b").count() == 0
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .table").evaluate_all(too_wide) == 0


def test_the_summary_starts_with_who_loses(explained, capsys):
    print_summary("evaluate", report := explained[1])

    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == report["segment_warning"]
    assert lines.count(report["segment_warning"]) == 1
    assert f"Its choice depends most on {SCRIPT}" in lines
    assert all(any(line.startswith(each["rule"]) for line in lines) for each in report["segments"])


def test_a_page_says_why_a_part_is_absent(show, tmp_path):
    page = show(scored(tmp_path / "report", [3, 1], 0.9), unfolded=False)

    assert "There are no segments, because a score table holds neither" in page.inner_text("#explanation")
    assert "in each arm to confirm the estimated gain, with a power of 80%" in page.inner_text("#launch")


@pytest.mark.parametrize(
    ("lower", "config", "ending"),
    [
        (-0.1, {}, "policy: over 14 decisions, the change may be anything from -5.0% to +35.0%."),
        (
            0.3,
            {"min_effect": 0.4},
            "by at least 0.4: over 14 decisions, the change may be anything from +15.0%",
        ),
        (0.3, {}, "better than the logged policy. "),  # It was withheld.
    ],
)
def test_no_verdict_claims_no_gain(referenced, lower, config, ending):
    changes = {
        "verdict": "inconclusive",
        "config": config,
        "difference": referenced["difference"] | {"lower": lower},
    }
    assert ending in " ".join(plain_verdict(Report.model_validate(referenced | changes)))
