"""Select words for images, and rank images by words.

`presence` is a model's calibrated probability that a word applies to an image.

Ranking first puts all words on one scale, after Scheirer et al.'s w-scores. A Weibull CDF W is
fitted to the amounts by which a word's highest log-odds x exceed a threshold u, and

    score = (1 + W(x − u)) / 2    above u
    score = exp((x − u) / σ) / 2  below u, where σ is the standard deviation of the log-odds.

W alone is 0 for all x below u, so words could not be combined there.
"""

import math
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.dataset import normalize_label
from subcat_torch.errors import InputError

MAX_LISTED_WORDS = 60  # in an error message
TAIL_FRACTION = 0.1
MIN_TAIL_SIZE = 10  # values, or half of all values if that is fewer
SHAPE_BOUNDS = (0.1, 5.0)  # without them, a tail of one or two values makes W a step function
BISECTION_STEPS = 40


def parse_words(text: str, words: Sequence[str]) -> list[int]:
    """Return the indices in `words` of the distinct comma-separated words in `text`.

    An exact match takes precedence; otherwise case and spacing are ignored.

    Raises:
        InputError: If `text` has no word, or one that is not in `words`.
    """
    index_by_key = {normalize_label(word): index for index, word in enumerate(words)}
    # A class name may contain a comma.
    parts = [text] if normalize_label(text) in index_by_key else text.split(",")
    indices = []
    for part in filter(None, map(str.strip, parts)):
        key = normalize_label(part)
        if key not in index_by_key:
            matches = [words[index_by_key[match]] for match in get_close_matches(key, index_by_key)]
            advice = f"Did you mean {' or '.join(matches)}?" if matches else _format_words(words)
            raise InputError(f"The word {part!r} is not a class of the model. {advice}")
        indices.append(words.index(part) if part in words else index_by_key[key])
    if not indices:
        raise InputError(f"Expected at least one word, got {text!r}. {_format_words(words)}")
    return list(dict.fromkeys(indices))


def _format_words(words: Sequence[str]) -> str:
    ending = ", …" if len(words) > MAX_LISTED_WORDS else "."
    return f"Valid words: {', '.join(words[:MAX_LISTED_WORDS])}{ending}"


def select_top_indices(probabilities: NDArray, top_k: int) -> list[int]:
    """Return the indices of the `top_k` largest `probabilities` (words,), in descending order."""
    return (-probabilities).argsort(kind="stable")[:top_k].tolist()


def count_top_words(presence: NDArray, top_k: int) -> dict[int, int]:
    """Count the images for which each word is the most probable one.

    Args:
        presence: (images, words).
        top_k: The maximum number of words to return.

    Returns:
        Nonzero image counts by word index, in descending order. Ties are ordered by the words'
        mean probability.
    """
    image_counts = np.bincount(presence.argmax(1), minlength=presence.shape[1])
    order = np.lexsort((-presence.mean(0), -image_counts))[:top_k].tolist()
    return {word: int(image_counts[word]) for word in order if image_counts[word]}


def rank_by_words(presence: NDArray) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Rank images by the geometric mean of their recalibrated scores, which requires all words.

    Args:
        presence: (images, query words).

    Returns:
        The image indices, best first, and the scores in input order; both (images,).
    """
    tiny = np.finfo(np.float64).tiny
    log_odds = np.log(presence.clip(tiny)) - np.log((1 - presence).clip(tiny))
    log_scores = np.mean([_compute_log_scores(column) for column in log_odds.T], 0)
    return np.lexsort((-log_odds.sum(1), -log_scores)), np.exp(log_scores)


def _compute_log_scores(log_odds: NDArray) -> NDArray[np.float64]:
    """Logarithms still separate the best images, whose scores would round to 1."""
    values = np.unique(log_odds)  # duplicate images count once
    if len(values) == 1:
        return np.full(len(log_odds), -math.log(2))
    tail_size = max(
        min(MIN_TAIL_SIZE, len(values) // 2),
        round(TAIL_FRACTION * len(values)),
        int((values > 0).sum()),  # all probabilities above 1/2
    )
    tail_size = min(tail_size, len(values) - 1)
    threshold = values[-tail_size - 1]
    shape, scale = fit_weibull(values[-tail_size:] - threshold)
    excess = log_odds - threshold
    tail_term = np.log1p(-np.exp(-((excess.clip(0) / scale) ** shape)) / 2)
    return tail_term + excess.clip(None, 0) / values.std()


def fit_weibull(values: NDArray) -> tuple[float, float]:
    """Return the maximum-likelihood shape k, within `SHAPE_BOUNDS`, and scale λ.

    The CDF is 1 − exp(−(x/λ)ᵏ), and k solves Σ xᵏ ln x / Σ xᵏ − 1/k = mean(ln x), whose left side
    increases with k. `scipy.stats.weibull_min.fit(values, floc=0)` gives the same estimate, but
    importing `scipy.stats` would make an indexed search about a quarter slower.

    Args:
        values: (n,), positive.
    """
    log_values, (low, high) = np.log(values / values.max()), SHAPE_BOUNDS
    for _ in range(BISECTION_STEPS):
        shape = (low + high) / 2
        powers = np.exp(shape * log_values)
        is_too_large = powers @ log_values / powers.sum() - 1 / shape > log_values.mean()
        low, high = (low, shape) if is_too_large else (shape, high)
    return shape, float(values.max() * powers.mean() ** (1 / shape))
