"""The latent SVM of Song's Fig. 6: a class's score is the maximum over its subcategories' SVMs."""

from typing import Any

import torch
from torch import Tensor

from subcat_torch.config.classifier import LatentSvmSettings
from subcat_torch.evaluation.splits import NEVER_HELD_OUT
from subcat_torch.heads.clustering import SubcategoryAssignment, cluster_landmarks
from subcat_torch.heads.head import FINAL_KEY, FitContext, KernelValues, Scorer
from subcat_torch.heads.subcategory import SubcategoryHead
from subcat_torch.heads.svm import FALLBACK_LOGIT, fit_svms


class LatentSvmHead(SubcategoryHead):
    """One SVM per subcategory, with members that are reassigned during training."""

    @classmethod
    def _fit_components(
        cls, context: FitContext, settings: LatentSvmSettings
    ) -> list[dict[str, Any]]:
        subcategories = refine_subcategories(
            context.kernel.landmark_gram,
            cluster_landmarks(context.kernel, context.labels, settings, context.seed),
            context.penalty,
            settings.rounds,
            context.use_fused_kernels,
        )
        return cls._fit_subcategory_svms(context, subcategories)

    def _create_scorer(self, is_held_out: Tensor | None, with_ablations: bool) -> Scorer:
        return self._score_classes

    def _score_classes(self, svm_scores: Tensor, values: KernelValues) -> dict[str, Tensor]:
        # One sigmoid for all SVMs preserves the order of their decision values.
        scores = (FALLBACK_LOGIT * self.between(values.landmark_cross)).sigmoid()
        classes = self.subcategories.classes.expand_as(scores)
        return {FINAL_KEY: torch.zeros_like(svm_scores).scatter_reduce(1, classes, scores, "amax")}


def refine_subcategories(
    gram: Tensor,
    subcategories: SubcategoryAssignment,
    penalty: float,
    max_rounds: int,
    use_fused_kernels: bool = True,
) -> SubcategoryAssignment:
    """Alternately fit the SVMs, and assign each image to its class's highest-scoring subcategory.

    Subcategories that become empty are removed.
    """
    labels = subcategories.classes[subcategories.assignment]
    folds = torch.full_like(labels, NEVER_HELD_OUT)
    for _ in range(max_rounds):
        signs, classes = subcategories.build_signs(), subcategories.classes
        svms, _ = fit_svms(gram, None, signs, folds, penalty, use_fused_kernels)
        best = svms(gram).masked_fill(labels[:, None] != classes, -torch.inf).argmax(1)
        if torch.equal(best, subcategories.assignment):
            break
        nonempty, assignment = best.unique(return_inverse=True)
        subcategories = SubcategoryAssignment(assignment, classes[nonempty])
    return subcategories
