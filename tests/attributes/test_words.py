import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import weibull_min
from sklearn.metrics import average_precision_score

from subcat_torch.attributes.words import (
    SHAPE_BOUNDS,
    count_top_words,
    fit_weibull,
    parse_words,
    rank_by_words,
)
from subcat_torch.errors import InputError

WORDS = ["Oak", "oak", "striped", "polka dotted", "red, worn"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" STRIPED , polka  dotted,,striped", [2, 3]), ("Oak,oak", [0, 1]), ("Red, worn", [4])],
)
def test_parse_words_ignores_case_and_spacing(text, expected):
    assert parse_words(text, WORDS) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("stripy", "Did you mean striped"), ("zzz", "Valid words: Oak"), (",", "at least one")],
)
def test_parse_words_suggests_valid_words(text, message):
    with pytest.raises(InputError, match=message):
        parse_words(text, WORDS)


def test_count_top_words_breaks_ties_by_mean_probability():
    presence = np.array([[0.6, 0.5, 0.55], [0.1, 0.9, 0.8]])
    assert list(count_top_words(presence, 3).items()) == [(1, 1), (0, 1)]


def test_fit_weibull_matches_scipy():
    values = 3 * np.random.default_rng(0).weibull(1.4, 200)
    shape, _, scale = weibull_min.fit(values, floc=0)
    assert fit_weibull(values) == pytest.approx((shape, scale), rel=1e-3)


def test_fit_weibull_clamps_shape():
    assert fit_weibull(np.array([2.0])) == pytest.approx((SHAPE_BOUNDS[1], 2))


@pytest.mark.parametrize("image_count", [1, 2, 3, 12, 20_000])
@pytest.mark.parametrize("outlier_count", [0, 2])
def test_rank_by_words_preserves_order_without_top_ties(image_count, outlier_count):
    log_odds = np.random.default_rng(image_count).normal(-6, 1, image_count)
    log_odds[:outlier_count] = [9, 12][: min(image_count, outlier_count)]
    order, scores = rank_by_words(expit(log_odds)[:, None])
    assert order.tolist() == np.argsort(-log_odds).tolist()
    assert (np.diff(scores[order]) <= 0).all()
    assert (np.diff(scores[order[:50]]) < 0).all()
    assert 0 <= scores.min() <= scores.max() <= 1


def test_rank_by_words_handles_constant_and_saturated_probabilities():
    order, scores = rank_by_words(np.array([[0.3, 0], [0.3, 1], [0.3, 0.5]]))
    assert order.tolist() == [1, 2, 0]
    assert np.isfinite(scores).all()
    assert rank_by_words(np.full((4, 1), 0.3))[1] == pytest.approx(0.5)


def test_rank_by_words_combines_words_of_different_scales():
    generator = np.random.default_rng(0)
    present = generator.random((1000, 2)) < 0.1
    log_odds = (generator.normal(0, 0.5, present.shape) + 5 * present) * [0.3, 2] - [9, 5]
    _, scores = rank_by_words(expit(log_odds))
    assert average_precision_score(present.all(1), scores) > 0.95
