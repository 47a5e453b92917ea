"""Score a model on held-out images, then fit it on all of them.

Three sets of codebooks serve all folds: one for the even folds, which has seen none of their
images, one for the odd folds, and one from all images for the final model. A new codebook changes
every vector, so a fit caches its codebooks and folds, and the next reuses them if the images have
changed little.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.shards import Entry, decode_json, encode_json
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.config.model import ModelSettings
from subcat_torch.evaluation.splits import (
    NEVER_HELD_OUT,
    UNASSIGNED_FOLD,
    create_holdout,
    extend_holdout,
)
from subcat_torch.pipeline.codebooks import convert_to_entry, convert_to_state
from subcat_torch.pipeline.fit import FitDriver
from subcat_torch.pipeline.results import FitResult, SplitResult, evaluate_model
from subcat_torch.pipeline.training_set import TrainingSet
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.progress import create_progress_bar
from subcat_torch.utils.tensors import add_key_prefix, select_by_prefix

MAX_CHANGED_FRACTION = 0.2  # images added or removed, relative to the current count
MAX_UNSEEN_FRACTION = 1 / 3  # of any one class
EVEN, ODD, FINAL = CODEBOOK_SETS = range(3)


class CrossValidation:
    """Call `fit_codebooks`, `run` and `fit_final_model`, in that order.

    Args:
        training: All the labeled images.
        test_mask: The images of a predefined test set. With none, it cross-validates.
        settings: The model's settings.
        store: Holds the vectors, and supplies the runtime.
        reuse_codebooks: Whether those of a previous fit on similar images may be used.

    Attributes:
        holdout: Each image's fold, and notes on the images that cannot be scored.
    """

    def __init__(
        self,
        training: TrainingSet,
        test_mask: NDArray[np.bool_],
        settings: ModelSettings,
        store: VectorStore,
        reuse_codebooks: bool,
    ):
        self.settings = settings.add_detail_feature(training.pixel_count)
        self.holdout = create_holdout(training.labels, training.groups, test_mask, settings.seed)
        self._training, self._store, self._reuse_codebooks = training, store, reuse_codebooks

    @property
    def tested_groups(self) -> NDArray[np.int64]:
        """The group of each tested image, in the order of the results of `run`."""
        folds = self.holdout.folds
        return self._training.groups[folds.argsort(kind="stable")][(folds < 0).sum() :]

    def fit_codebooks(self) -> bool:
        """Fit or reuse the codebooks. Return True on reuse, which may change `holdout`."""
        training, settings, folds = self._training, self.settings, self.holdout.folds
        parities = np.where(folds == NEVER_HELD_OUT, NEVER_HELD_OUT, folds % 2)
        sets = [training.select(parities != index) for index in CODEBOOK_SETS]
        self._driver = driver = FitDriver(settings, sets, self._store, None, training.pixel_count)
        features = {name: f.encoding_settings for name, f in driver.codebook_features.items()}
        key = compute_cache_key(self._store.runtime, features, settings.seed, settings.orientations)
        namespace, image_keys = CacheNamespace("fits", key), [i.key for i in training.images]
        if features and self._reuse_codebooks and self._load_codebooks(namespace, image_keys):
            return True
        entry: Entry = {"images": encode_json(image_keys), "folds": folds}
        for index, states in zip(CODEBOOK_SETS, driver.fit_codebooks(CODEBOOK_SETS), strict=True):
            for name, state in states.items():
                entry |= add_key_prefix(f"{index}.{name}", convert_to_entry(state))
        if features:
            namespace.write({compute_cache_key(None, sorted(image_keys)): entry})
        return False

    def run(self) -> list[SplitResult]:
        """Extract all vectors, then fit and test one model per fold."""
        driver, folds = self._driver, self.holdout.folds
        fold_indices = np.unique(folds[folds >= 0]).tolist()
        splits = [self._training.split(folds == fold) for fold in fold_indices]
        # A fold's value ranges, and so its pixels, may differ from the final model's.
        images = [image for training, _ in splits for image in training.list_images()]
        images += [example.image for _, test in splits for example in test]
        driver.extract(sorted({FINAL, *(fold % 2 for fold in fold_indices)}), images)
        results = []
        with create_progress_bar("Scoring", len(splits), "fold") as bar:
            for fold, (training, test) in zip(fold_indices, splits, strict=True):
                fit = driver.fit_model(
                    fold % 2, training=training, with_novelty=False, quantize=False
                )
                results.append(evaluate_model(fold + 1, test, fit, self._store))
                del fit  # frees it before the next one is fitted
                bar.update()
        return results

    def fit_final_model(self) -> FitResult:
        """Fit the model on all images."""
        return self._driver.fit_model(FINAL)

    def _load_codebooks(self, namespace: CacheNamespace, image_keys: Sequence[str]) -> bool:
        labels, groups = self._training.labels, self._training.groups
        for entry in _find_similar_fits(namespace, image_keys):
            by_key = dict(zip(decode_json(entry["images"]), entry["folds"].tolist(), strict=True))
            previous_folds = np.array([by_key.get(key, UNASSIGNED_FOLD) for key in image_keys])
            holdout = extend_holdout(
                self.holdout, previous_folds, labels, groups, self.settings.seed
            )
            if holdout and _covers_every_class(previous_folds, labels):
                self.holdout, tensors = holdout, convert_to_state(entry)
                for index in CODEBOOK_SETS:
                    names = self._driver.codebook_features
                    states = {n: select_by_prefix(f"{index}.{n}", tensors) for n in names}
                    self._driver.set_codebooks(index, states)
                return True
        return False


def _covers_every_class(previous_folds: NDArray[np.int64], labels: NDArray) -> bool:
    """Images that a codebook has not seen resemble each other, and all future images.

    A class that consists of them would attract every prediction.
    """
    is_unseen = previous_folds == UNASSIGNED_FOLD
    return all(is_unseen[labels == c].mean() <= MAX_UNSEEN_FRACTION for c in np.unique(labels))


def _find_similar_fits(namespace: CacheNamespace, image_keys: Sequence[str]) -> list[Entry]:
    """Return the cached fits on nearly these images, the most similar first."""
    current, candidates = set(image_keys), []
    for key in sorted(namespace.list_keys()):
        for entry in namespace.read([key]).values():
            change_count = len(current ^ set(decode_json(entry["images"])))
            if change_count <= MAX_CHANGED_FRACTION * len(current):
                candidates.append((change_count, entry))
    return [entry for _, entry in sorted(candidates, key=lambda pair: pair[0])]
