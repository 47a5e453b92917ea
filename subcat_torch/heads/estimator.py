"""The subcategory classifier as a scikit-learn estimator on feature vectors."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from torch import Tensor

from subcat_torch.config.classifier import SubcategorySettings
from subcat_torch.errors import InputError
from subcat_torch.evaluation.splits import find_linked_groups
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum
from subcat_torch.heads.subcategory import SubcategoryFusionHead
from subcat_torch.heads.training_kernel import build_training_kernel, check_size
from subcat_torch.utils.runtime import Runtime

UNIT_NORM_TOLERANCE = 1e-2
BLOCK_ROWS = 2048
FLOAT_DTYPES = (np.float64, np.float32)
FEATURE_NAME = "x"


class SubcategoryClassifier(ClassifierMixin, BaseEstimator):
    """Subcategory fusion with a linear kernel, on the rows of an array or a tensor.

    The defaults are the paper's, except that the classes are balanced and cross-validation selects
    the fusion weight. The method's constants assume unit vectors, which are used unchanged. Other
    data is centered, and scaled by one factor to a mean squared norm of 1.

    Args:
        multiclass: "one_vs_one", "one_vs_rest" or "least_squares".
        C: The penalty of the SVMs and of Eq. 5.
        balanced: Give all classes equal weight, whatever their sizes.
        folds: The number of cross-validation folds for calibration.
        landmarks: The maximum number of rows from which subcategories are made, or None for all.
        clustering: "llc" (Eq. 2), "kmeans", "spectral" or "ssc" (Eq. 1).
        subcategory_size: The mean number of rows per subcategory.
        sparsity: P in Eq. 2 and 8.
        locality: λ in Eq. 2 and 8.
        averaged: M in Eq. 4.
        beta: β in Eq. 7.
        term: The weight of Eq. 7's subcategory term, or candidates for it.
        neighbors: The neighbor search, "gram" or "faiss".
        svdd: The solver of Eq. 5, "batched" or "cvxpylayers".
        random_state: A seed, a NumPy RandomState, or None.
        device: The device of the computation. By default it is that of the training data.

    Attributes:
        classes_: The sorted class labels.
        subcategories_: The subcategory index of each training row.
        term_: The selected fusion weight.
        classifier_: The fitted `VectorClassifier`.
    """

    def __init__(
        self,
        *,
        multiclass: str = "one_vs_one",
        C: float = 1.6,
        balanced: bool = True,
        folds: int = 5,
        landmarks: int | None = 8000,
        clustering: str = "llc",
        subcategory_size: int = 20,
        sparsity: int = 15,
        locality: float = 0.01,
        averaged: int = 6,
        beta: float = 0.2,
        term: float | Sequence[float] = (0.0, 0.25, 0.5, 1.0),
        neighbors: str = "gram",
        svdd: str = "batched",
        random_state: Any = 0,
        device: str | torch.device | None = None,
    ):
        self.multiclass = multiclass
        self.C = C
        self.balanced = balanced
        self.folds = folds
        self.landmarks = landmarks
        self.clustering = clustering
        self.subcategory_size = subcategory_size
        self.sparsity = sparsity
        self.locality = locality
        self.averaged = averaged
        self.beta = beta
        self.term = term
        self.neighbors = neighbors
        self.svdd = svdd
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the classifier.

        Args:
            X: Training vectors, of shape (N, D).
            y: Class labels, of shape (N,).
            groups: Group identifiers, of shape (N,). Calibration keeps each group in one fold.

        Returns:
            This estimator.
        """
        fields = SubcategorySettings.model_fields
        parameters = {name: value for name, value in self.get_params().items() if name in fields}
        settings = SubcategorySettings.parse({"kind": "subcategory", "feature": None} | parameters)
        data_device = X.device if isinstance(X, Tensor) else "cpu"
        device = Runtime.from_device(self.device or data_device).device
        X, y = validate_data(self, _convert_to_host(X), _convert_to_host(y), dtype=FLOAT_DTYPES)
        check_classification_targets(y)
        if groups is None:
            groups = np.arange(len(y))
        else:
            check_consistent_length(y, groups := column_or_1d(_convert_to_host(groups)))
            groups = find_linked_groups(groups.tolist())
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("Expected y to have at least two classes, got one class.")

        check_size(len(X), 2 * X[0].nbytes, settings, device)
        self.center_, self.scale_ = _fit_normalization(X)
        kernels = {FEATURE_NAME: Kernel("linear", self._normalize_rows(X, device))}
        kernel = WeightedKernelSum(kernels, {"all": {FEATURE_NAME: 1.0}})
        seed = self._draw_seed()
        training = build_training_kernel(kernel, labels, settings.landmarks, seed)
        head, *_ = SubcategoryFusionHead.fit(training, labels, settings, groups=groups, seed=seed)
        sources = torch.arange(len(X), device=device)
        self.classifier_ = VectorClassifier(kernel, head, None, sources, training.landmark_indices)
        self.subcategories_ = head.subcategories.assignment.cpu().numpy()
        self.term_ = head.get_fusion_weight()
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return probabilities (T, classes), in the order of `classes_`, for `X` (T, D)."""
        check_is_fitted(self, "classes_")
        X = validate_data(self, _convert_to_host(X), dtype=FLOAT_DTYPES, reset=False)
        classifier, blocks = self.classifier_, []
        for start in range(0, len(X), BLOCK_ROWS):
            queries = self._normalize_rows(X[start : start + BLOCK_ROWS], classifier.kernel.device)
            blocks.append(classifier.compute_probabilities({FEATURE_NAME: queries}))
        return torch.cat(blocks).cpu().numpy()

    def predict(self, X: Any) -> NDArray:
        """Return the most probable label (T,) for each row of `X` (T, D)."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _normalize_rows(self, X: NDArray, device: torch.device) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray((X - self.center_) / self.scale_)).to(device)

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _convert_to_host(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _fit_normalization(X: NDArray) -> tuple[NDArray, float]:
    if np.abs(np.linalg.norm(X, axis=1) - 1).max() < UNIT_NORM_TOLERANCE:
        return np.zeros(X.shape[1], X.dtype), 1.0
    scale = float(np.sqrt(X.var(0, dtype=np.float64).sum()))
    return X.mean(0, dtype=np.float64).astype(X.dtype), scale or 1.0
