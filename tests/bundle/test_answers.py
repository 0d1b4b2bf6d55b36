import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from studies import SUPPORTS, made_up, shop

from ccn_tasks import CCN, InputError, load
from ccn_tasks.decision.plot import _distribution
from ccn_tasks.outcome.support import Support

TABLE = shop(300, seed=3).assign(v=12.5)


@pytest.fixture(params=["estimator", "bundle"])
def model(request, shop_model, shop_bundle):
    return shop_model if request.param == "estimator" else load(shop_bundle)


def test_a_dict_or_a_series_is_one_person(model):
    expected = model.decide(TABLE[7:8], "y > v")
    pd.testing.assert_frame_equal(model.decide(TABLE.iloc[7], "y > v"), expected)
    for person in (TABLE.iloc[7].to_dict(), TABLE[7:8].to_dict("list")):
        pd.testing.assert_frame_equal(model.decide(person, "y > v"), expected.reset_index(drop=True))
        assert model.effect(person) == model.effect(TABLE[7:8])
        assert model.predict(person)["control"].mean() == expected["mean_control"].to_numpy()


def test_the_interval_of_an_effect_is_that_of_the_gain(model):
    (low, high) = model.effect_interval(TABLE[:20])
    scores = model.decide(TABLE[:20], interval=True)
    np.testing.assert_allclose((low + high) / 2, model.effect(TABLE[:20]))
    np.testing.assert_allclose(high - low, scores["gain_high"] - scores["gain_low"], rtol=1e-4)
    narrow = model.effect_interval(TABLE[:20], "E-Mail", alpha=0.3173)
    np.testing.assert_allclose(1.96 * (narrow[1] - narrow[0]), high - low, rtol=1e-3)
    assert not np.any(model.effect_interval(TABLE[:20], "control"))


def test_the_score_is_the_negative_crps(model):
    draws = {arm: outcome.sample(2000, seed=0) for arm, outcome in model.predict(TABLE).items()}
    own = np.where(TABLE["arm"] == "control", draws["control"], draws["E-Mail"])
    crps = np.abs(own - TABLE["spend"].to_numpy()).mean(0) - np.abs(own - own[::-1]).mean(0) / 2
    assert model.score(TABLE) == pytest.approx(-crps.mean(), rel=0.01)
    weighted = model.score(TABLE, TABLE["arm"].to_numpy(), "spend", TABLE["member"])
    assert weighted == pytest.approx(-crps[TABLE["member"]].mean(), rel=0.01)


def test_a_plot_has_each_arm_and_the_threshold(model):
    person = TABLE.iloc[0]
    ax = model.plot(person, "cvar(y, 0.1) + prob(y > v)", threshold="v - 1", ax=Figure().subplots())
    marks = {line.get_xdata()[0] for line in ax.lines if len(line.get_xdata()) == 2}
    tails = [outcome.quantile(0.1)[0] for outcome in model.predict(person).values()]
    assert sorted(marks) == pytest.approx(sorted([11.5, 12.5, *tails]))
    assert [text.get_text().split(":")[0] for text in ax.get_legend().get_texts()] == ["control", "E-Mail"]
    with pytest.raises(InputError, match="one person"):
        model.plot(TABLE)


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
def test_a_picture_holds_nearly_all_the_mass(support):
    outcome = made_up(support, rows=1)
    ax = Figure().subplots()
    _distribution(ax, outcome, outcome.quantile(0.001)[0], outcome.quantile(0.995)[0], 0, 1, "")
    drawn = [bar.get_height() for bar in ax.patches]
    for x, y in (line.get_data() for line in ax.lines):
        drawn.append(y[1] if len(x) == 2 else sum(y) * (x[1] - x[0]))
    assert sum(drawn) == pytest.approx(1, abs=0.02)


def test_an_unknown_role_or_option_gets_a_suggestion(shop_model):
    with pytest.raises(InputError, match='Did you mean "cluster"'):
        CCN().fit(TABLE, "arm", "spend", clusters="region")
    with pytest.raises(InputError, match=r"CCN\(reference="):
        CCN().evaluate(TABLE, "arm", "spend", reference="control")
    with pytest.raises(InputError, match='Did you mean "quantiles"'):
        shop_model.decide(TABLE, quantile=0.5)


def test_fit_says_what_it_dropped():
    table = TABLE.assign(spend=TABLE["spend"].mask(TABLE.index < 3))
    with pytest.warns(UserWarning, match=r"3 with no outcome.*Not used: id \(an id\), v \(constant\)"):
        model = CCN(steps=20, members=2).fit(table, "arm", "spend")
    assert model.unused_ == {"id": "an id", "v": "constant"}


def test_a_picture_of_a_count_shows_the_whole_chance_of_zero():
    outcome = made_up(Support(0.0, 1.0, log=True, step=1.0, atoms=(0.0,)), rows=1)
    bars, wide = Figure().subplots(2)
    _distribution(bars, outcome, 0, 80, 0, 1, "")
    _distribution(wide, outcome, 0, 5000, 0, 1, "")
    assert bars.patches[0].get_height() == pytest.approx(outcome.cdf(0)[0])
    assert wide.texts[0].get_text() == f"{outcome.cdf(0)[0]:.0%}"
