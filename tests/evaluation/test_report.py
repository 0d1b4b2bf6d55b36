import html
import re

import numpy as np
import pytest
from studies import shop

from ccn_tasks.evaluation.report import drawing
from ccn_tasks.evaluation.report.verdict import verdict

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """These tests read the words. Drawing is slow, and the command's test does it."""
    monkeypatch.setattr(drawing, "render", lambda draw, kind: b"")


def headings(evaluation):
    return re.findall("<h[23]>(.*?)</h", evaluation.html())


def test_the_report_leads_with_the_arm_that_works_and_says_which_way_is_better(judge):
    table = shop().assign(spend=lambda t: t.spend + (t.arm != "control"))
    evaluation = judge(table, covariates=["age", "region"])
    headline = evaluation.metrics["verdict"]["headline"]
    assert re.match(r'Against "control", "E-Mail" raises average spend by .*\. Choosing person', headline)
    assert headings(evaluation)[:2] == ["What does each arm do?", "Does choosing person by person add to it?"]
    assert "A higher spend is taken to be better" in repr(evaluation)
    assert "It can speak for everyone" in repr(evaluation)
    assert "A higher utility is taken to be better" in judge(table, "-y").html()
    framed = re.fullmatch('<iframe [^<>]*sandbox=""[^<>]* srcdoc="([^"<>]*)"></iframe>', evaluation._repr_html_())
    assert html.unescape(framed[1]) == evaluation.html()


def test_the_verdict_gives_an_arms_own_interval_and_names_the_arm_that_is_not_beaten(judge):
    found = judge(shop()).metrics
    found["advantage_over"] = {
        "control": {"estimate": 1.0, "low": 0.5, "high": 1.5, "se": 0.25},
        "E-Mail": {"estimate": 2.0, "low": -1.0, "high": 5.0, "se": 1.5},
    }
    found["advantage"] = found["advantage_over"]["control"] | {"low": -1.0, "over": "control"}
    said = verdict(found)
    assert said["choice"].endswith('no clear evidence that choosing person by person beats giving everyone "E-Mail".')
    assert 'over giving everyone "E-Mail" is 2.0 (-1.0 to 5.0)' in " ".join(said["details"])


def test_sections_with_nothing_to_say_are_left_out(judge):
    table = shop().assign(spend=np.random.default_rng(5).normal(size=600))
    optional = {"What does more spending buy?", "Subgroups", "Could a hidden confounder overturn it?"}
    assert not optional & set(headings(judge(table)))
    assert optional < set(headings(judge(shop(), budget=200, subgroups=["region"])))


def test_arms_with_no_reference_are_still_compared(judge):
    evaluation = judge(shop().replace({"control": "Letter"}).assign(spend=lambda t: t.spend + (t.arm == "Letter")))
    assert 'highest under "Letter"' in evaluation.metrics["verdict"]["finding"]
    assert evaluation.metrics["effect_on_treated"] is None
    assert evaluation.metrics["heterogeneity"]["p"] < 0.001
    assert "Average effect" not in evaluation.html()


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("spend", np.nan, "missing for 150 of 600 people"),
        ("arm", None, "rows with no arm, of which there are 150"),
        ("w", 0, "weight of zero, of which there are 150"),
    ],
)
def test_it_does_not_claim_to_speak_for_rows_that_it_left_out(judge, column, value, words):
    table = shop().assign(w=1)
    table.loc[::4, column] = value
    said = repr(judge(table, weight="w"))
    assert words in said
    assert "speak for everyone" not in said


def test_drop_outs_whom_nobody_stands_for_count_as_unsupported(judge):
    table = shop(1200)
    table.loc[(table["age"] > 50) & (table["arm"] == "E-Mail"), "spend"] = np.nan
    evaluation = judge(table)
    assert evaluation.metrics["study"]["unheard"] == {"control": 0, "E-Mail": pytest.approx(0.39, abs=0.07)}
    assert 0.17 < 1 - evaluation.metrics["overlap"]["supported"] < 0.45
    assert "no weight can stand for them" in repr(evaluation)


@pytest.mark.parametrize(
    ("effects", "utility", "named"),
    [((-1, -3), "y", "b"), ((1, -3), "y", "a"), ((-1, 3), "-y", "a"), ((1, 3), "-y", "b")],
)
def test_the_headline_names_the_largest_gain_or_else_the_largest_harm(effects, utility, named, judge):
    table = shop().assign(arm=np.resize(["control", "a", "b"], 600))
    table["spend"] = np.random.default_rng(0).normal(size=600) + np.resize([0, *effects], 600)
    assert f'"control", "{named}"' in judge(table, utility).metrics["verdict"]["finding"]


def test_the_worst_tenth_is_the_highest_where_lower_is_better(judge):
    evaluation = judge(table := shop(), "-y")
    found = evaluation.metrics["distributions"]
    assert found["current_practice"]["cvar"]["0.1"]["estimate"] == pytest.approx(table["spend"].nlargest(60).mean())
    mirrored = judge(table.assign(spend=-table["spend"])).metrics["distributions"]["policy"]["cvar"]["0.1"]
    assert found["policy"]["cvar"]["0.1"]["estimate"] == pytest.approx(-mirrored["estimate"], abs=0.1)
    assert "Mean of the highest tenth" in evaluation.html()


def test_bounds_that_meet_are_shown_as_one_chance(judge):
    evaluation = judge(shop())
    evaluation.people[0]["benefit"] = (0.481, 0.481)
    assert "<td>48.1%</td>" in evaluation.html()
