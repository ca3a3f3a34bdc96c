"""monitor.html as a browser shows it."""

import pytest

from timeloom.rl.monitoring.page import monitoring_page
from timeloom.rl.monitoring.schema import Monitoring

SCRIPT = "<script>document.title='run'</script>"
LONG = "no_place_to_break_" * 12


def interval(value, **more):
    return {"value": value, "lower": value - 0.5, "upper": value + 0.5, **more}


def drift(feature, excused, **more):
    facts = {
        "kind": "categories",
        "size": 0.3,
        "importance": 0.25,
        "of_candidates": False,
        "alert": not excused,
    }
    return facts | {
        "feature": feature,
        "excused": excused,
        "message": f"{feature} has other categories.",
        **more,
    }


def day(ds, reward):
    return {"ds": ds, "rows": 1200, "reward": interval(reward), "metrics": {SCRIPT: interval(1)}}


QUIET = {
    **{
        "model_id": "m",
        "dataset_id": "d",
        "ds_range": None,
        "rows": 2400,
        "features": 40,
        "reference": "model",
    },
    **{"alerts": [], "drift": [], "unused_features": [], "agreement": None, "realised": None, "notes": []},
    "config": {"report": "s3://user:secret@bucket/report"},
}
CONTRAST = {"held_out": interval(4), "difference": interval(-1, promised=interval(2), status="below")}
ALARMED = QUIET | {
    "ds_range": ("2026-03-01", "2026-03-02"),
    "alerts": [{"kind": "drift", "message": f"{SCRIPT} has other categories."}],
    "drift": [drift(SCRIPT, None, bins=[{"label": LONG, "before": 0.3, "now": 0}]), drift(LONG, "policy")],
    "agreement": {
        **{"rows": 2000, "share": 0.875, "policy": {"kind": "greedy", "temperature": 1.0, "epsilon": 0.1}},
        "by_day": {"2026-03-01": 0.75},
        "examples": [{"mdp_id": SCRIPT, "sequence_number": 3, "detail": LONG}],
    },
    "realised": {
        **interval(3, promised=interval(5), status="below"),
        **{"gamma": 0.9, "horizon": 7, "time_unit": None, "episodes": 300, "rows": 2000},
        **{"sampled_share": 1, "cut_off_share": 0.4, "metrics": {SCRIPT: interval(2)}},
        "by_day": [day("2026-03-01", 6), day("2026-03-02", 7)],
        "holdout": CONTRAST | {"marker": "arm=old", "episodes": 40, "metrics": {SCRIPT: CONTRAST}},
    },
    "notes": [LONG],
}


def shown(browser, file, found, width):
    file.write_bytes(monitoring_page(Monitoring(**found)))
    page, noise = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url == file.as_uri() or noise.append(request.url))
    page.on("console", lambda message: noise.append(message.text))
    page.goto(file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(
        "[...document.querySelectorAll('.table')].every(x => x.scrollWidth == x.clientWidth)"
    )
    assert "secret" not in page.content()
    assert noise == []
    return page


@pytest.mark.parametrize("width", [1200, 360])
def test_it_leads_with_the_alerts_and_shows_what_is_behind_them(browser, tmp_path, width):
    page = shown(browser, tmp_path / "monitor.html", ALARMED, width)

    assert page.title() == page.inner_text("h1") == "Monitoring: 1 alert"
    assert page.locator("header li").first.inner_text() == f"drift {SCRIPT} has other categories."
    assert page.locator(".tiles strong").all_inner_texts() == ["2", "87.5%", "3", "5"]
    value, against, days, features = (table.locator("tbody tr") for table in page.locator("table").all())
    assert " ".join(value.first.inner_text().split()) == "reward 3 2.5 to 3.5 5 4.5 to 5.5 below"
    assert "\N{MINUS SIGN}1.5 to \N{MINUS SIGN}0.5" in against.first.inner_text()
    assert days.first.inner_text().split()[:4] == ["2026-03-01", "1,200", "75.0%", "6"]
    assert [row.locator(".badge").inner_text() for row in features.all()] == ["categories", "expected"]
    assert page.locator("figure svg").count() == 4
    page.close()


def test_a_quiet_week_without_served_rows(browser, tmp_path):
    page = shown(browser, tmp_path / "monitor.html", QUIET, 360)
    assert page.inner_text("h1") == "Monitoring: no alert"
    assert page.locator("h2").all_inner_texts() == ["Features that moved", "Settings"]
    page.close()
