"""tuning.html as a browser shows it."""

import pytest

from timeloom.rl.tuning.html import tuning_page
from timeloom.rl.tuning.records import Difference, Findings, Importance, Trial

SCRIPT = "<script>document.title='run'</script>"
LONG = "no_place_to_break_" * 12


def trial(number, state, score, **more):
    settings = {"algorithm": "cql", "cql_weight": number / 10, "network.module": LONG} if number else {}
    return Trial(number=number, settings=settings, algorithm="cql", state=state, score=score, **more)


FINDINGS = Findings(
    search_id="",
    trials=[
        trial(0, "complete", 1.0),
        trial(1, "failed", None, error=SCRIPT),
        trial(2, "pruned", 9.0, interim_scores=(9.0,)),
        trial(3, "complete", 3.0, difference=Difference(value=2, lower=0.5, upper=3.5)),
    ],
    best=3,
    reason="It beats the default.",
    by_rollouts=False,
    importance=[Importance(setting="cql_weight", algorithm="cql", importance=0.75)],
    space={"cql": {"cql_weight": {"low": 0.1, "high": 1, "log": True}, "network.module": [LONG, SCRIPT]}},
    shared={"warm_start": "s3://user:secret@bucket/key"},
)


@pytest.mark.parametrize("width", [1200, 360])
def test_it_shows_the_winner_what_mattered_and_every_trial(browser, tmp_path, width):
    (file := tmp_path / "tuning.html").write_bytes(tuning_page(FINDINGS))
    page, noise = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url == file.as_uri() or noise.append(request.url))
    page.on("console", lambda message: noise.append(message.text))
    page.goto(file.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")

    assert page.inner_text("h1").split("\n") == ["Tuning: trial 3 is kept", "It beats the default."]
    assert "+0.5 to +3.5" in page.inner_text("header")
    assert page.locator("figure svg").count() == 2
    mattered, trials = (table.locator("tbody tr") for table in page.locator("table").all())
    assert mattered.inner_text().split() == ["cql_weight", "of", "cql", "75.0%", "0.3"]
    assert [text[0] for text in trials.all_inner_texts()] == ["3", "0", "2", "1"]
    assert SCRIPT in trials.last.inner_text()
    assert "secret" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.evaluate(
        "[...document.querySelectorAll('.table')].every(x => x.scrollWidth == x.clientWidth)"
    )
    assert noise == []
    page.close()
