from types import SimpleNamespace

import pytest

from timeloom.rl.models.budget import Budget
from timeloom.rl.report.charts import frontier_chart
from timeloom.rl.report.rendering import _ENVIRONMENT

NAME = "<script>alert(1)</script>" + "messages" * 6
LIMIT = {"metric": NAME, "met": True, "provable": True, "value": 2.0, "logged": 5.0, "margin": 0.5}
POINTS = [
    {
        "price": 3 - cost,
        "cost": cost,
        "value": value,
        "lower": value - 1,
        "upper": value + 1,
        "chosen": cost == 2,
    }
    for cost, value in enumerate([4, 8, 10, 11])
]
BUDGET = Budget(
    constraints=[
        LIMIT | {"rule": "at_most", "limit": 2.5, "price": 1},
        LIMIT | {"rule": "max_rise", "limit": "5%", "price": 0},
    ],
    frontier=[{"metric": NAME, "logged": {"cost": 5, "value": 6}, "points": POINTS}],
)
PAGE = """{% extends "page.html.jinja" %}{% block title %}Budget{% endblock %}
{% block main %}{% include "budget.html.jinja" %}{% endblock %}"""


@pytest.mark.parametrize(("width", "judged"), [(1200, "trained"), (360, "exploring more")])
def test_it_shows_the_limits_and_where_the_logger_and_the_policy_lie(browser, width, judged):
    model = SimpleNamespace(
        budget=BUDGET, gamma=0.99, policy=SimpleNamespace(epsilon=0.0), model_id="trained"
    )
    values = {"model": model, "report": SimpleNamespace(model_id=judged), "frontier_chart": frontier_chart}
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    page.set_content(_ENVIRONMENT.from_string(PAGE).render(values))
    first, second = (row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all())
    assert first[:3] == [NAME, "at most 2.5", "5"]
    assert (second[1], second[-1]) == ("max rise 5%", "does not bind")
    assert ("another level of exploration" in page.inner_text("#budget")) == (judged != "trained")
    logger, chosen = (page.locator(f'use[style*="{fill}"]').bounding_box() for fill in ("#39424f", "#e07b10"))
    assert chosen["x"] < logger["x"]
    assert chosen["y"] < logger["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()
