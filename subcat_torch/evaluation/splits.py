"""Seeded splits and folds that keep classes balanced and related images together."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from subcat_torch.utils.text import format_count, format_list

NEVER_HELD_OUT = -1  # the fold of an item that is in every training set
UNASSIGNED_FOLD = -2  # the fold of an item that is new since the previous assignment
HOLDOUT_FOLD_COUNT = 5
MAX_UNTESTED_FRACTION = 0.05  # of the images, which a refit may skip in order to reuse codebooks


def sample_training_half(labels: NDArray, seed: int, split: int) -> NDArray[np.bool_]:
    """Return a mask of a random half of each class, rounded up, for the split number `split`."""
    sort_keys = np.random.default_rng([seed, split]).random(len(labels))
    mask = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        mask[members[sort_keys[members].argsort()[: (len(members) + 1) // 2]]] = True
    return mask


def assign_grouped_folds(
    labels: NDArray, groups: NDArray, fold_count: int, seed: int
) -> NDArray[np.int64]:
    """Assign each class's groups, in random order, to folds 0, 1, … without dividing a group.

    Every class starts at fold 0, so small classes of equal size stay equal in every training set.

    Args:
        labels: Class of each item, of shape (N,).
        groups: Group ID of each item, of shape (N,).
        fold_count: Maximum number of folds.
        seed: Seed of the groups' order.

    Returns:
        Fold indices without gaps, of shape (N,). A class that would lie in a single fold gets
        `NEVER_HELD_OUT`.
    """
    unassigned = np.full(len(labels), UNASSIGNED_FOLD)
    folds = extend_grouped_folds(unassigned, labels, groups, fold_count, seed)
    is_held_out = folds != NEVER_HELD_OUT
    folds[is_held_out] = np.unique(folds[is_held_out], return_inverse=True)[1]
    return folds


def extend_grouped_folds(
    previous_folds: NDArray[np.int64], labels: NDArray, groups: NDArray, fold_count: int, seed: int
) -> NDArray[np.int64]:
    """Assign each new group to the fold that has the fewest groups of its class.

    Args:
        previous_folds: Fold of each item, or `UNASSIGNED_FOLD` for a new item, of shape (N,).
        labels: Class of each item, of shape (N,).
        groups: Group ID of each item, of shape (N,).
        fold_count: Maximum number of folds.
        seed: Seed of the new groups' order.

    Returns:
        Fold indices, of shape (N,). An item stays in its previous fold, or gets `NEVER_HELD_OUT`
        if its group now spans several folds or its class lies in a single fold.
    """
    _, groups = np.unique(groups, return_inverse=True)
    sort_keys = np.random.default_rng(seed).random(len(labels))
    is_assigned = previous_folds != UNASSIGNED_FOLD
    group_folds = np.full(groups.max() + 1, UNASSIGNED_FOLD)
    group_folds[groups[is_assigned]] = previous_folds[is_assigned]
    group_folds[groups[is_assigned & (previous_folds != group_folds[groups])]] = NEVER_HELD_OUT
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        class_groups, first_indices = np.unique(groups[members], return_index=True)
        class_groups = class_groups[sort_keys[members[first_indices]].argsort()]
        class_folds = group_folds[class_groups]  # a group can span classes, and so have a fold
        fold_sizes = np.bincount(class_folds[class_folds >= 0], minlength=fold_count)
        for group in class_groups[class_folds == UNASSIGNED_FOLD]:
            group_folds[group] = fold_sizes.argmin()
            fold_sizes[group_folds[group]] += 1
        if len(np.unique(group_folds[class_groups])) == 1:
            group_folds[class_groups] = NEVER_HELD_OUT
    return group_folds[groups]


def find_linked_groups(*keys: Iterable[Hashable]) -> NDArray[np.int64]:
    """Return group IDs such that items with an equal value of any key are in one group.

    Args:
        *keys: Iterables of equal length N, with one value per item.
    """
    edges = []
    for key in keys:
        first_indices: dict[Hashable, int] = {}
        firsts = [first_indices.setdefault(value, i) for i, value in enumerate(key)]
        edges += [(i, first) for i, first in enumerate(firsts) if first != i]
    return find_connected_groups(len(firsts), edges)


def find_connected_groups(item_count: int, edges: Sequence[tuple[int, int]]) -> NDArray[np.int64]:
    """Return each item's connected component in the undirected graph with these `edges`."""
    endpoints = np.array(edges, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(endpoints)), shape=(item_count, item_count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


class Holdout(NamedTuple):
    """The assignment of a dataset's images to test folds.

    Attributes:
        folds: Fold of each image, or `NEVER_HELD_OUT`, of shape (N,).
        is_predefined: True if the only fold is the user's test set, False for cross-validation.
        notes: Sentences on the images and classes that are not scored.
    """

    folds: NDArray[np.int64]
    is_predefined: bool
    notes: list[str]

    @property
    def description(self) -> str:
        """The protocol as a noun phrase, such as "5-fold cross-validation"."""
        if self.is_predefined:
            return "the test directory"
        return f"{len(set(self.folds) - {NEVER_HELD_OUT})}-fold cross-validation"


def create_holdout(
    labels: NDArray, groups: NDArray, test_mask: NDArray[np.bool_], seed: int
) -> Holdout:
    """Hold out the predefined test set without leakage, or else assign cross-validation folds.

    Args:
        labels: Class name of each image, of shape (N,).
        groups: Group ID of each image, of shape (N,). Duplicates and images of one specimen have
            the same ID.
        test_mask: Marks the predefined test set, of shape (N,). All False if there is none.
        seed: Seed of the fold assignment.

    Returns:
        The holdout. All its folds are `NEVER_HELD_OUT` if fewer than two classes can be tested.
    """
    notes = []
    if test_mask.any():
        is_leaked = test_mask & np.isin(groups, groups[~test_mask])
        has_unseen_label = test_mask & ~np.isin(labels, labels[~test_mask])
        if is_leaked.any():
            notes.append(
                f"Not scored: {format_count(int(is_leaked.sum()), 'test image')} with a copy or"
                " the same specimen among the training images."
            )
        # These move to the training set, and so must the rest of their groups.
        is_tested = test_mask & ~np.isin(groups, groups[is_leaked | has_unseen_label])
        if _is_scorable(labels[is_tested]):
            reason = "not in both the training and the test directory"
            notes += _describe_untested_classes(labels, is_tested, reason)
            return Holdout(np.where(is_tested, 0, NEVER_HELD_OUT), True, notes)
        notes.append(
            "The test directory has fewer than two classes that can be scored, so all images are"
            " cross-validated."
        )
    folds = assign_grouped_folds(labels, groups, HOLDOUT_FOLD_COUNT, seed)
    if not _is_scorable(labels[folds >= 0]):
        return Holdout(np.full_like(folds, NEVER_HELD_OUT), False, [])
    notes += _describe_untested_classes(labels, folds >= 0, "having a single image or specimen")
    return Holdout(folds, False, notes)


def extend_holdout(
    holdout: Holdout, previous_folds: NDArray[np.int64], labels: NDArray, groups: NDArray, seed: int
) -> Holdout | None:
    """Extend `previous_folds` to new images without moving an existing image to another fold.

    The codebooks of the previous fit have then seen no image that they are tested on.

    Args:
        holdout: The result of `create_holdout` for the current images.
        previous_folds: Fold of each image in the previous fit, or `UNASSIGNED_FOLD`, of shape (N,).
        labels: Class name of each image, of shape (N,).
        groups: Group ID of each image, of shape (N,).
        seed: Seed of the fold assignment.

    Returns:
        A replacement for `holdout`, or None if a class, or more than `MAX_UNTESTED_FRACTION` of
        the images, would lose test coverage.
    """
    is_tested = holdout.folds >= 0
    if holdout.is_predefined or not is_tested.any():
        is_constrained = is_tested & (previous_folds != UNASSIGNED_FOLD)
        return holdout if (previous_folds == holdout.folds)[is_constrained].all() else None
    folds = extend_grouped_folds(previous_folds, labels, groups, HOLDOUT_FOLD_COUNT, seed)
    untested_fraction = np.mean(is_tested & (folds < 0))
    has_same_classes = set(labels[folds >= 0]) == set(labels[is_tested])
    if has_same_classes and untested_fraction <= MAX_UNTESTED_FRACTION:
        return holdout._replace(folds=folds)
    return None


def _is_scorable(test_labels: NDArray) -> bool:
    # With one class, a constant prediction would score 100%.
    return len(set(test_labels)) >= 2


def _describe_untested_classes(
    labels: NDArray, is_tested: NDArray[np.bool_], reason: str
) -> list[str]:
    untested = set(labels) - set(labels[is_tested])
    return [f"Learned but not scored, {reason}: {format_list(untested)}."] if untested else []
