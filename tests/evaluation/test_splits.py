import numpy as np
import pytest

from subcat_torch.evaluation.splits import (
    NEVER_HELD_OUT,
    UNASSIGNED_FOLD,
    assign_grouped_folds,
    create_holdout,
    extend_grouped_folds,
    extend_holdout,
    find_linked_groups,
)


@pytest.mark.parametrize("seed", range(40))
def test_grouped_folds_keep_groups_together_and_every_class_in_training(seed):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(8, size=22), random.integers(16, size=22)
    folds = assign_grouped_folds(labels, groups, 3, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(3))
    assert set(folds) - {NEVER_HELD_OUT} == set(range(folds.max() + 1))


def test_grouped_folds_are_balanced_within_each_class():
    labels = np.repeat([0, 1, 2], [10, 2, 1])
    folds = assign_grouped_folds(labels, np.arange(13), 5, 0)
    assert np.bincount(folds[:10]).tolist() == [2] * 5
    assert sorted(folds[10:]) == [NEVER_HELD_OUT, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_extended_folds_preserve_assignments_groups_and_classes(seed):
    random = np.random.default_rng(seed)
    labels, groups = random.integers(8, size=60), random.integers(45, size=60)
    previous = random.integers(UNASSIGNED_FOLD, 5, size=60)
    folds = extend_grouped_folds(previous, labels, groups, 5, seed)
    assert ((folds == previous) | (folds == NEVER_HELD_OUT) | (previous == UNASSIGNED_FOLD)).all()
    assert folds.min() >= NEVER_HELD_OUT
    for fold in range(5):
        assert not set(groups[folds == fold]) & set(groups[folds != fold])
        assert set(labels[folds != fold]) == set(labels)


def test_linked_groups_are_transitive():
    assert find_linked_groups("aabcd", [1, 2, 2, 3, 3]).tolist() == [0, 0, 0, 1, 1]


def test_holdout_excludes_leaked_images_and_unseen_classes_from_the_test_set():
    labels, groups = np.array([*"ababac"]), np.array([0, 1, 2, 3, 0, 5])
    holdout = create_holdout(labels, groups, np.arange(6) >= 2, 0)
    assert holdout.is_predefined and np.flatnonzero(holdout.folds == 0).tolist() == [2, 3]
    assert "1 test image with a copy" in holdout.notes[0] and holdout.notes[1].endswith(": c.")


def test_holdout_cross_validates_if_the_test_set_has_one_class():
    holdout = create_holdout(np.array([*"aaabbb"]), np.arange(6), np.arange(6) == 0, 0)
    assert holdout.description == "3-fold cross-validation"
    assert "fewer than two classes" in holdout.notes[0]


def test_extended_holdout_is_refused_if_too_many_images_become_untested():
    labels, groups = np.arange(40) % 2, np.arange(40)
    holdout = create_holdout(labels, groups, np.zeros(40, bool), 0)
    previous = np.where(groups < 30, groups % 5, UNASSIGNED_FOLD)
    extended = extend_holdout(holdout, previous, labels, groups, 0)
    assert (extended.folds[:30] == previous[:30]).all() and extended.folds.min() == 0
    previous[:3] = NEVER_HELD_OUT
    assert extend_holdout(holdout, previous, labels, groups, 0) is None
