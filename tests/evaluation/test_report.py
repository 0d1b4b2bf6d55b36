import html
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies import shop

from ccn_tasks import InputError
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation.report import drawing
from ccn_tasks.evaluation.report.blocks import ReportTable
from ccn_tasks.evaluation.report.names import naming
from ccn_tasks.evaluation.report.verdict import verdict

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """These tests read the words. Drawing is slow, and the command's test does it."""
    monkeypatch.setattr(drawing, "render", lambda draw, kind: b"")


def headings(evaluation):
    return re.findall("<(?:h2|h3|summary)>(.*?)</", evaluation.html())


def first_screen(evaluation):
    header = re.search("<header>(.*)</header>", evaluation.html(), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<.*?>", " ", header)).split())


def test_the_report_leads_with_the_arm_that_works_and_says_which_way_is_better(judge):
    table = shop().assign(spend=lambda t: t.spend + (t.arm != "control"))
    evaluation = judge(table, covariates=["age", "region"])
    headline = evaluation.metrics["verdict"]["headline"]
    assert re.match(r'Against "control", "E-Mail" raises average spend by .*\. Choosing person', headline)
    assert headings(evaluation)[:3] == ["Checks", "What does each arm do?", "Does choosing person by person add to it?"]
    assert "A higher spend is taken to be better" in repr(evaluation)
    assert "Every row has similar training rows in each arm" in evaluation.details()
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
    found["recommendation"]["targeting_helps"] = False
    said = verdict(found)
    assert said["choice"].endswith('no clear evidence that choosing person by person beats giving everyone "E-Mail".')
    assert 'over giving everyone "E-Mail" is 2 (-1 to 5)' in " ".join(said["details"])


def test_sections_with_nothing_to_say_are_left_out(judge):
    table = shop().assign(spend=np.random.default_rng(5).normal(size=600))
    optional = {"What does more spending buy?", "Subgroups by region", "Could a hidden confounder overturn it?"}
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
    evaluation = judge(table, weight="w")
    assert re.search("Warnings: .*(left out|missing)", repr(evaluation))
    assert words in evaluation.details()
    assert "Every row has similar" not in evaluation.details()


def test_drop_outs_whom_nobody_stands_for_count_as_unsupported(judge):
    table = shop(1200)
    table.loc[(table["age"] > 50) & (table["arm"] == "E-Mail"), "spend"] = np.nan
    evaluation = judge(table)
    assert evaluation.metrics["study"]["unheard"] == {"control": 0, "E-Mail": pytest.approx(0.39, abs=0.07)}
    assert 0.17 < 1 - evaluation.metrics["overlap"]["supported"] < 0.45
    assert "no weight can stand for them" in evaluation.details()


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
    assert ">48.1%</td>" in evaluation.html()


def test_the_first_screen_has_the_action_its_worth_its_cost_and_a_subgroup_that_differs(judge, covers):
    evaluation = judge(shop(2000), cost="E-Mail: 0.5", budget=250, subgroups=["age", "member"], id="id")
    best = evaluation.metrics["recommendation"]
    assert covers(best["total"], 2 * 500)
    assert best["total"]["estimate"] == pytest.approx(
        2000 * evaluation.metrics["advantage_over"]["control"]["estimate"]
    )
    words = first_screen(evaluation)
    assert 'Choose person by person, within the budget of 250: give "E-Mail" to 25% and "control" to 75%.' in words
    assert f"In total, for 2,000 people {best['total']['estimate']:,.0f} " in words
    assert f"Cost {best['spent']:.0f} of the budget of 250" in words
    assert "differs by age" in words
    assert "differs by member" not in words


@pytest.mark.parametrize(
    ("effect", "action", "against"),
    [
        (1, 'Give everyone "E-Mail".', "control"),
        (-1, 'Give everyone "control".', None),
        (0, "Nothing is shown to do better than ", ...),
    ],
)
def test_one_arm_is_recommended_where_nothing_more_is_shown_to_help(judge, effect, action, against):
    table = shop().assign(spend=lambda t: np.random.default_rng(5).normal(effect * (t.arm != "control")))
    metrics = judge(table).metrics
    assert metrics["verdict"]["action"].startswith(action)
    assert against in (..., metrics["recommendation"]["against"])


def test_a_clear_gain_is_recommended_over_a_larger_one_that_may_be_noise(judge):
    table = shop(900).assign(arm=np.resize(["control", "steady", "wild"], 900))
    table["spend"] = np.random.default_rng(0).normal(table.arm == "steady")
    table.loc[2, "spend"] = 900
    metrics = judge(table).metrics
    assert metrics["average_effect"]["wild"]["estimate"] > metrics["average_effect"]["steady"]["estimate"]
    assert metrics["verdict"]["action"] == 'Give everyone "steady".'


def test_a_recommendation_that_current_practice_beats_carries_a_warning(judge):
    """The drug helps where x is far from zero, which the doctors know and the linear model cannot learn."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 3000)
    helps = np.abs(x) > 0.4
    arm = 1 * (rng.random(3000) < np.where(helps, 0.85, 0.15))
    table = pd.DataFrame({"x": x, "arm": arm, "spend": rng.normal(arm * np.where(helps, 2, -2))})
    words = first_screen(judge(table.assign(p=np.where(helps, 0.85, 0.15)), propensity=["1:p"]))
    assert 'Give everyone arm "1".' in words
    assert "Current practice does better" in words
    assert "Current practice does better" not in first_screen(judge(shop()))


def test_arms_that_cannot_be_compared_get_the_cause_and_only_the_effect_where_they_overlap(judge, covers):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-1, 3, (3000, 3)), columns=["score", "age", "size"])
    table["arm"] = 1 * (10 * table.score + rng.logistic(size=3000) > 0)
    table["spend"] = table.age + table.arm * (1 + 2 * table.score) + rng.normal(size=3000)  # 3 on average
    evaluation = judge(table, allow=["score"], subgroups=["age"])
    overlap = evaluation.metrics["overlap"]
    assert overlap["causes"] == ["score"]
    assert covers(overlap["trimmed_effects"]["1"], 1)
    assert 'follows "score"' in evaluation.metrics["verdict"]["headline"]
    for words in (repr(evaluation), html.unescape(evaluation.html())):
        assert re.search(r"Only among the \d+% of people who could have had either arm \(mostly where score", words)
        assert words.count("raises average") == 1
        assert not re.search(
            "Every row has|support every|advantage|Average effect|differs? between|person by person", words
        )


def test_a_title_and_labels_name_the_columns_and_the_arms(judge):
    table = shop().replace({"control": 0, "E-Mail": 95}).rename(columns={"age": "age: years"})
    labels = ["Spend: Sales: net ($)", "95: <b>Mail</b>", "arm: Offer", "age: years: Age"]
    named = judge(table).with_study(naming(make_sample(table, Roles("arm", "spend")), "Spring <i>", labels))
    assert re.match(r'Against Offer "0", "<b>Mail</b>" .* average Sales: net \(\$\)', named.details())
    assert "<h1>Spring &lt;i&gt;</h1>" in named.html()
    assert "<b>Mail" not in named.html()
    assert "<td>Age &gt; 45" in named.html()
    assert list(named.metrics["treat_all"]) == ["0", "95"]


@pytest.mark.parametrize(
    ("label", "words"),
    [("spent: Sales", 'Did you mean "spend"'), ("spend", "NAME: TEXT"), ({"spend": ""}, "NAME: TEXT")],
)
def test_a_label_for_nothing_is_refused(label, words):
    with pytest.raises(InputError, match=words):
        naming(make_sample(shop(), Roles("arm", "spend")), label=label)


@pytest.mark.parametrize("seed", range(5))
def test_a_column_has_one_precision_that_hides_no_interval(seed):
    rng = np.random.default_rng(seed)
    estimates, margins = 10 ** rng.uniform(-3, 3, (2, 6))
    rows = [
        [{"estimate": x, "low": x - margin, "high": x + margin}] for x, margin in zip(estimates, margins, strict=True)
    ]
    printed = [[cell.text, *cell.below.split(" to ")] for (cell,) in ReportTable(["a"], rows).cells]
    assert len({len(number.partition(".")[2]) for numbers in printed for number in numbers}) == 1
    assert all(low != high for _, low, high in printed)


@pytest.mark.parametrize("zeros", [0, 0.3, 0.99])
def test_plots_show_the_bulk_of_a_skewed_outcome(zeros):
    spend = stats.lognorm(1.5)
    values = np.append(0, spend.ppf(np.linspace(0.0001, 0.9999, 500)))
    low, high = drawing.bulk(values, (zeros + (1 - zeros) * spend.cdf(values))[None])
    assert low <= spend.ppf(0.01)
    assert spend.ppf(0.85) < high < spend.ppf(0.95)
