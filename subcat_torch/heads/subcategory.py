"""Heads with subcategories, and Song et al.'s fusion of them with the multiclass SVM.

Eq. 7 scores a class as Pm + weight · Σₖ wₖqₖ(βPb + (1 − β)Pw), over its subcategories k. Pm is the
multiclass SVM's probability, Pb the probability from the subcategory's SVM, Pw its
within-subcategory probability, w its contribution to the query (Eq. 8) and q its quality (Eq. 9).
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.config.classifier import SubcategorySettings
from subcat_torch.heads.calibration import select_fusion_weight
from subcat_torch.heads.clustering import SubcategoryAssignment, cluster_landmarks
from subcat_torch.heads.head import (
    FINAL_KEY,
    FitContext,
    Head,
    KernelValues,
    Scorer,
    load_selected_value,
)
from subcat_torch.heads.svm import BinarySvms, fit_svms
from subcat_torch.heads.within_subcategory import WithinSubcategoryScorer, fit_centers
from subcat_torch.ops.gram import mirror_lower_triangle
from subcat_torch.ops.groups import (
    PADDING,
    build_member_table,
    compute_squared_distances,
    gather_gram_blocks,
)
from subcat_torch.ops.memory import compute_cpu_cache_length

MIN_SQUARED_DISTANCE = 1e-12  # relative to the squared norms; anything less is rounding error
MAX_QUALITY_RATIO = 4  # between a quality and the median, in either direction
ABLATION_KEYS = "between", "within", "contribution", "quality"


class SubcategoryHead(Head):
    """The base of the heads that have one SVM per subcategory.

    Args:
        *args: The arguments of `Head`.
        subcategories: The subcategory of each of the N training images.
        between: The SVM of each subcategory against the other classes, over the L landmarks.
    """

    def __init__(self, *args: Any, subcategories: SubcategoryAssignment, between: BinarySvms):
        super().__init__(*args)
        self.subcategories, self.between = subcategories, between

    @staticmethod
    def _fit_subcategory_svms(
        context: FitContext, landmark_subcategories: SubcategoryAssignment
    ) -> list[dict[str, Any]]:
        """Fit the SVMs, and assign every image to the subcategory of its nearest landmark."""
        kernel = context.kernel
        svms, fold_svms = fit_svms(
            kernel.landmark_gram,
            None,
            landmark_subcategories.build_signs(),
            context.folds[kernel.landmark_indices],
            context.penalty,
            context.use_fused_kernels,
        )
        fold_svms += [svms] * (context.fold_count - len(fold_svms))  # folds without a landmark
        nearest = kernel.find_nearest_landmarks(context.labels)
        subcategories = SubcategoryAssignment(
            landmark_subcategories.assignment[nearest], landmark_subcategories.classes
        )
        return [
            {"subcategories": subcategories, "between": between} for between in (svms, *fold_svms)
        ]

    @classmethod
    def _load_components(
        cls, state: Mapping[str, Tensor], settings: Any, prefix: str
    ) -> dict[str, Any]:
        subcategories = SubcategoryAssignment.from_state_dict(state, f"{prefix}subcategories.")
        between = BinarySvms.from_state_dict(state, f"{prefix}between.")
        return {"subcategories": subcategories, "between": between}


class SubcategoryFusionHead(SubcategoryHead):
    """The multiclass SVM plus the subcategory term of Eq. 7.

    Args:
        *args: The arguments of `Head`.
        within: The scorer of Pw and w.
        quality: q, of shape (J,).
        fusion_weight: The weight of the subcategory term, as a float64 scalar.
        **components: The keyword arguments of `SubcategoryHead`.
    """

    settings: SubcategorySettings
    quality: Tensor
    fusion_weight: Tensor

    def __init__(
        self,
        *args: Any,
        within: WithinSubcategoryScorer,
        quality: Tensor,
        fusion_weight: Tensor,
        **components: Any,
    ):
        super().__init__(*args, **components)
        self.within = within
        self.register_buffer("quality", quality)
        self.register_buffer("fusion_weight", fusion_weight)

    def get_fusion_weight(self) -> float:
        """Return the selected weight of the subcategory term."""
        return float(self.fusion_weight)

    def reduce_precision(self) -> None:
        """Round the Gram matrix to float32."""
        if self.within.gram is not None:
            self.within.gram = self.within.gram.float()

    @classmethod
    def _fit_components(
        cls, context: FitContext, settings: SubcategorySettings
    ) -> list[dict[str, Any]]:
        kernel, gram = context.kernel, context.kernel.landmark_gram
        mirror_lower_triangle(gram)  # exact symmetry lets a model file hold one triangle
        subcategories = cluster_landmarks(kernel, context.labels, settings, context.seed)
        members = build_member_table(subcategories.assignment, len(subcategories.classes))
        centers = fit_centers(gram, members, settings, context.penalty, context.use_fused_kernels)
        shared = {
            "within": WithinSubcategoryScorer(gram, members, centers, settings),
            "quality": compute_quality(gram, context.labels[kernel.landmark_indices], members),
            # The folds are scored at weight 1. The scores at other weights follow linearly.
            "fusion_weight": gram.new_ones(()),
        }
        return [shared | svms for svms in cls._fit_subcategory_svms(context, subcategories)]

    @classmethod
    def _load_components(
        cls, state: Mapping[str, Tensor], settings: SubcategorySettings, prefix: str
    ) -> dict[str, Any]:
        weight = load_selected_value(state, f"{prefix}fusion_weight", settings.term_candidates)
        return super()._load_components(state, settings, prefix) | {
            "within": WithinSubcategoryScorer.from_state_dict(state, settings, f"{prefix}within."),
            "quality": state[f"{prefix}quality"],
            "fusion_weight": weight,
        }

    def _select_parameters(
        self, svm_scores: Tensor, scores: Tensor, labels: NDArray, groups: NDArray
    ) -> Tensor:
        terms, settings = scores - svm_scores, self.settings
        weight = select_fusion_weight(
            settings.term_candidates, svm_scores, terms, labels, groups, settings.balanced
        )
        self.fusion_weight = terms.new_full((), weight)
        return svm_scores + weight * terms

    def _count_values_per_query(self) -> int:
        return super()._count_values_per_query() + self.within.count_values_per_query()

    def _create_scorer(self, is_held_out: Tensor | None, with_ablations: bool) -> Scorer:
        # A compiled graph cannot branch on the weight, so it evaluates the term if it can.
        if torch.compiler.is_compiling():
            is_svm_alone = self.within.gram is None
        else:
            is_svm_alone = is_held_out is None and self.get_fusion_weight() == 0
        if is_svm_alone:
            keys = (*ABLATION_KEYS, FINAL_KEY) if with_ablations else (FINAL_KEY,)
            return lambda svm_scores, _: dict.fromkeys(keys, svm_scores)
        tables, beta = self.within.build_tables(is_held_out), self.settings.beta
        class_matrix = F.one_hot(self.subcategories.classes, self.class_count).double()

        def score_block(svm_scores: Tensor, values: KernelValues) -> dict[str, Tensor]:
            within, contribution = self.within(values.landmark_cross, values.query_norms, tables)
            between = self.between.compute_probabilities(values.landmark_cross)
            weight = self.fusion_weight
            if self.settings.balanced:
                weight = weight * compute_class_balance_weight(self.subcategories, svm_scores)

            def fuse_scores(factors: Tensor, between: Tensor, within: Tensor) -> Tensor:
                term = (factors * (beta * between + (1 - beta) * within)) @ class_matrix
                return svm_scores + weight * term

            factors, scores = contribution * self.quality, {}
            if with_ablations:  # Song's Fig. 5: one of the two probabilities, or of the two factors
                variants = (
                    fuse_scores(factors, between, between),
                    fuse_scores(factors, within, within),
                    fuse_scores(contribution, between, within),
                    fuse_scores(self.quality, between, within),
                )
                scores = dict(zip(ABLATION_KEYS, variants, strict=True))
            return scores | {FINAL_KEY: fuse_scores(factors, between, within)}

        return score_block


def compute_quality(gram: Tensor, labels: Tensor, members: Tensor) -> Tensor:
    """Return Eq. 9: each subcategory's distance to other classes over its diameter, with mean 1.

    The ratio is unbounded for near-duplicates, which would suppress all other subcategories, so it
    is clamped around the median. The median replaces it where either length is 0.

    Args:
        gram: (N, N) Gram matrix.
        labels: (N,) class indices.
        members: (J, m) padded member table of the subcategories.
    """
    norms, valid = gram.diagonal(), members != PADDING
    minima = []
    row_count = compute_cpu_cache_length(gram.device, 8 * len(gram))
    for rows, row_labels in zip(gram.split(row_count), labels.split(row_count), strict=True):
        distances = norms.add(rows, alpha=-2)  # squared, less the row's squared norm
        minima.append(distances.masked_fill_(row_labels[:, None] == labels, torch.inf).amin(1))
    separation = (norms + torch.cat(minima))[members].masked_fill(~valid, torch.inf).amin(1)
    member_distances = compute_squared_distances(gather_gram_blocks(gram, members))
    diameter = (member_distances * (valid[:, :, None] & valid[:, None])).amax((1, 2))

    is_defined = torch.minimum(separation, diameter) > MIN_SQUARED_DISTANCE * norms.mean()
    if not is_defined.any():
        return torch.ones_like(diameter)
    ratios = (separation / diameter).sqrt()
    median = ratios[is_defined].quantile(0.5)
    ratios = ratios.where(is_defined, median)
    ratios = ratios.clamp(median / MAX_QUALITY_RATIO, median * MAX_QUALITY_RATIO)
    return ratios / ratios.mean()


def compute_class_balance_weight(
    subcategories: SubcategoryAssignment, svm_scores: Tensor
) -> Tensor:
    """Return the mean (T, 1) of smaller size / larger size over class pairs, weighted by Pm·Pm.

    A larger class has members nearer to any query, so between classes of unequal sizes the
    subcategory term only favors the larger. The result is 1 if all sizes are equal.
    """
    labels = subcategories.classes[subcategories.assignment]
    sizes = F.one_hot(labels, svm_scores.shape[1]).sum(0).to(svm_scores.dtype)
    ratios = torch.minimum(sizes[:, None] / sizes, sizes / sizes[:, None])
    off_diagonal = 1 - torch.eye(len(sizes), dtype=sizes.dtype, device=sizes.device)
    weighted_sum = ((svm_scores @ (ratios * off_diagonal)) * svm_scores).sum(1, keepdim=True)
    total_weight = ((svm_scores @ off_diagonal) * svm_scores).sum(1, keepdim=True)
    return torch.where(total_weight > 0, weighted_sum / total_weight, 1)
