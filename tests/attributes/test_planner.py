import numpy as np
import pytest

from subcat_torch.attributes import planner


def generate_annotations(word_count=15, images_per_key=12):
    """Key k has word k + 1 with probability 0.95, and word k + 2 with probability 0.5."""
    keys = np.repeat(np.arange(word_count), images_per_key)
    probabilities = np.array([1, 0.95, 0.5, *[0.02] * (word_count - 3)])
    draws = np.random.default_rng(0).random((len(keys), word_count))
    return draws < probabilities[(np.arange(word_count) - keys[:, None]) % word_count], keys


def compute_reference_order(present, keys, key, presence):
    """Transcribe section 2.1 of Cimpoi et al., one word at a time."""
    scores, p0 = {}, 1 / present.shape[1]
    for word in set(range(present.shape[1])) - {key}:
        with_key, others = present[keys == key, word], present[keys != word, word]
        p = (with_key.sum() + (others.sum() + 0.5) / (len(others) + 1)) / (len(with_key) + 1)
        scores[word] = p if presence is None else presence[word] * p / (1 - p) * (1 - p0) / p0
    return sorted(scores, key=lambda word: (-scores[word], word))


def test_joint_probability_counts_pairs():
    present = np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1], [0, 0, 1]], bool)
    pair_counts = planner.compute_joint_probability(present) * 4
    assert pair_counts.tolist() == [[3, 2, 1], [2, 2, 1], [1, 1, 2]]


def test_order_questions_puts_correlated_words_first():
    present, keys = generate_annotations()
    conditional = planner.compute_conditional_probability(present, keys)
    order = planner.order_questions(conditional, np.arange(15))
    assert (order[:, 0] == (np.arange(15) + 1) % 15).all()
    assert (order[:, 1] == (np.arange(15) + 2) % 15).mean() > 0.9
    (recall,) = planner.evaluate_plan(present, keys, 2).recalls
    assert (recall.curve[0], recall.curve[-1]) == (0, 1)
    assert recall.curve[2] == pytest.approx(1.45 / 1.69, abs=0.06)


@pytest.mark.parametrize("with_classifier", [False, True])
def test_cross_validation_matches_reference(with_classifier):
    present, keys = generate_annotations(word_count=7)
    presence = np.random.default_rng(1).random(present.shape) if with_classifier else None
    ranks = planner.cross_validate_ranks(present, keys, presence)
    recalled_counts, complete_count = np.zeros(7), 0
    for index, key in enumerate(keys):
        is_training = np.arange(len(keys)) % 12 != index % 12
        image_presence = presence[index] if with_classifier else None
        order = compute_reference_order(
            present[is_training], keys[is_training], key, image_presence
        )
        assert ranks[index].argsort().tolist() == [key, *order]
        recalled_counts[order[:2]] += present[index, order[:2]]
        complete_count += not present[index, order[2:]].any()
    recall = planner.compute_recall(ranks, planner.get_extra_word_mask(present, keys), 2)
    assert (recall.recalled_counts == recalled_counts).all()
    assert recall.complete_fraction == pytest.approx(complete_count / len(keys))
    assert recall.curve[2] == pytest.approx(recalled_counts.sum() / (present.sum() - len(keys)))


def test_evaluate_plan_gives_chance_recall_for_independent_words():
    keys = np.repeat(np.arange(41), 12)
    present = np.random.default_rng(0).random((len(keys), 41)) < 0.05
    (recall,) = planner.evaluate_plan(present, keys, 10).recalls
    assert recall.curve[10] == pytest.approx(0.25, abs=0.05)


def test_evaluate_plan_improves_with_accurate_classifier():
    present, keys = generate_annotations()
    evaluation = planner.evaluate_plan(present, keys, 3, np.where(present, 0.9, 0.001))
    by_key, with_classifier = evaluation.recalls
    assert with_classifier.curve[3] > by_key.curve[3] + 0.05


def test_evaluate_plan_tests_only_images_with_predictions():
    present, keys = generate_annotations()
    presence = np.where(present, 0.9, 0.001)
    presence[30:] = np.nan
    evaluation = planner.evaluate_plan(present, keys, 100, presence)
    assert (evaluation.test_count, evaluation.budget) == (30, 14)
    assert evaluation.occurrence_counts.sum() == present[:30].sum() - 30


@pytest.mark.parametrize("probability", [np.nan, 0.0])
def test_cross_validate_ranks_ignores_uninformative_classifier(probability):
    present, keys = generate_annotations()
    ranks = planner.cross_validate_ranks(present, keys, np.full(present.shape, probability))
    assert (ranks == planner.cross_validate_ranks(present, keys)).all()
