"""The gain from fusion under each interpretation of Song et al.'s text, paired by split.

song_readings.py RUN..., for directories that train.py wrote on these images with
experiment=song2015 and classifier.multiclass=one_vs_one.

Every interpretation is scored on the test images, so the maximum over them is biased upward.
"""

import json
import sys
from collections import defaultdict
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import Tensor

from subcat_torch.config.compose import parse_model_settings
from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.evaluation.metrics import compute_mean_class_accuracy
from subcat_torch.evaluation.splits import assign_grouped_folds
from subcat_torch.experiment.protocols import load_protocol
from subcat_torch.heads import clustering, within_subcategory
from subcat_torch.heads.head import KernelValues
from subcat_torch.heads.multiclass import compute_class_scores
from subcat_torch.heads.subcategory import SubcategoryFusionHead
from subcat_torch.heads.svm import fit_svms
from subcat_torch.heads.training_kernel import TrainingKernel
from subcat_torch.heads.within_subcategory import WithinSubcategoryScorer
from subcat_torch.model.serialization import load_model
from subcat_torch.ops.groups import gather_gram_blocks
from subcat_torch.ops.linalg import CholeskyRidgeSolver
from subcat_torch.ops.llc import compute_locality_codes
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime

BLOCK_ROWS = 256


class Factors(NamedTuple):
    """The factors of Eq. 7's subcategory term, for T queries and J subcategories."""

    between: Tensor  # Pb (T, J)
    within: Tensor  # Pw (T, J)
    contribution: Tensor  # w (T, J)

    def compute_term(self, head, beta):
        mixed = beta * self.between + (1 - beta) * self.within
        class_matrix = F.one_hot(head.subcategories.classes, head.class_count).double()
        return (self.contribution * head.quality * mixed) @ class_matrix


def build_scorer(head, **changes):
    """Return `head.within` with changed settings, and the same fitted centers."""
    within, settings = head.within, head.settings.model_copy(update=changes)
    return WithinSubcategoryScorer(within.gram, within.members, within.centers, settings)


def compute_factors(head, cross, norms, **changes):
    scorer = build_scorer(head, **changes)
    tables, blocks = scorer.build_tables(), (cross.split(BLOCK_ROWS), norms.split(BLOCK_ROWS))
    results = [scorer(*block, tables) for block in zip(*blocks, strict=True)]
    within, contribution = map(torch.cat, zip(*results, strict=True))
    return Factors(head.between.compute_probabilities(cross), within, contribution)


def count_votes(head, cross):
    """Return LIBSVM's scores without probabilities: the pairwise SVMs' votes for each class."""
    first, second = torch.triu_indices(head.class_count, head.class_count, 1)
    winners = torch.where(head.multiclass(cross) > 0, first, second)
    return F.one_hot(winners, head.class_count).sum(1)


def compute_one_vs_rest_probabilities(gram, labels, cross, penalty):
    signs = 2 * F.one_hot(torch.from_numpy(labels)).T.char() - 1
    folds = torch.from_numpy(assign_grouped_folds(labels, np.arange(len(labels)), 5, 0))
    svms, _ = fit_svms(gram, None, signs, folds, penalty, use_fused_kernels=True)
    probabilities = svms.compute_probabilities(cross)
    return probabilities / probabilities.sum(1, keepdim=True)


def compute_center_distances(scorer, cross, norms):
    """Return ‖x − f‖ for each query and subcategory."""
    centers, blocks = scorer.centers, gather_gram_blocks(scorer.gram, scorer.members)
    center_norms = torch.einsum("jm,jmn,jn->j", centers, blocks, centers)
    products = (cross[:, scorer.members] * centers).sum(2)
    return (norms[:, None] - 2 * products + center_norms).clamp(min=0).sqrt()


def compute_squared_locality_codes(atoms, cross, norms, valid, locality):
    distances = (atoms.diagonal(dim1=1, dim2=2) - 2 * cross + norms[:, None]).clamp(min=0).sqrt()
    return compute_locality_codes(atoms, cross, norms, valid, locality * distances)


def tune_on_test_set(test_labels, head, pm, cross, norms):
    """Return the scores of the most accurate of 144 settings of P, M, λ and β."""
    candidates = []
    for sparsity, averaged, locality in product((5, 15, 25), (1, 3, 6, 12), (0.01, 0.1, 1)):
        changes = {"sparsity": sparsity, "averaged": averaged, "locality": locality}
        factors = compute_factors(head, cross, norms, neighbors="gram", **changes)
        candidates += [pm + factors.compute_term(head, beta) for beta in (0, 0.2, 0.5, 1)]
    return max(
        candidates, key=lambda s: compute_mean_class_accuracy(test_labels, s.argmax(1).numpy())
    )


def score_interpretations(head, labels, test_labels, cross, norms):
    settings, gram = head.settings, head.within.gram
    pm = compute_class_scores(head.multiclass, cross, head.class_count, settings.multiclass)
    one_vs_rest = compute_one_vs_rest_probabilities(gram, labels, cross, settings.C)
    factors = compute_factors(head, cross, norms)

    def compute_term(beta=settings.beta, **changes):
        return factors._replace(**changes).compute_term(head, beta)

    def rescore_head(**changes):
        variant = deepcopy(head)
        variant.within = build_scorer(head, **changes)
        return variant(KernelValues(cross, cross, norms)).scores

    def refit_head(scale=1, **changes):
        scaled, indices = scale * gram, torch.arange(len(labels))
        kernel = TrainingKernel(scaled, indices, scaled, None, CholeskyRidgeSolver)
        variant, *_ = SubcategoryFusionHead.fit(
            kernel, labels, settings.model_copy(update=changes), groups=indices.numpy()
        )
        return variant(KernelValues(scale * cross, scale * cross, scale * norms)).scores

    with (
        patch.object(clustering, "compute_locality_codes", compute_squared_locality_codes),
        patch.object(within_subcategory, "compute_locality_codes", compute_squared_locality_codes),
    ):
        squared_locality_scores = refit_head()
    class_size, term = np.bincount(labels).max(), compute_term()
    center_distances = compute_center_distances(head.within, cross, norms)
    return {
        "Pm": pm,
        "SVM by votes": count_votes(head, cross),
        "one-vs-rest SVM": one_vs_rest,
        "the term alone": term,
        "fused": pm + term,
        "Pm from one-vs-rest": one_vs_rest + term,
        "Nc/20 rounded up": refit_head(subcategory_size=class_size / np.ceil(class_size / 20)),
        "d² on the diagonal": squared_locality_scores,
        "squared norms of 2": refit_head(scale=2),
        "Pw from x, not x′": pm + compute_term(within=(-center_distances).exp()),
        "negative w dropped": pm + compute_term(contribution=factors.contribution.clamp(min=0)),
        "beta on Pw": pm + compute_term(beta=1 - settings.beta),
        "P covers all subcategories": rescore_head(sparsity=len(head.within.members)),
        "the term at half weight": pm + term / 2,
        "the term at double weight": pm + 2 * term,
        "tuned on the test images": tune_on_test_set(test_labels, head, pm, cross, norms),
    }


def measure_accuracies(run_directory):
    """Return each interpretation's accuracy on every split of a run."""
    config = OmegaConf.to_container(OmegaConf.load(run_directory / "config.yaml"), resolve=True)
    numbers = json.loads((run_directory / "metrics.json").read_text())["protocol"]["splits"]
    dataset, settings = DatasetSettings.parse(config["dataset"]), parse_model_settings(config)
    runtime, accuracies = Runtime.from_device("cpu"), defaultdict(list)
    for split in load_protocol(dataset, numbers, settings).splits:
        model = load_model(run_directory / f"split_{split.number}/model.safetensors", runtime)
        with VectorStore(runtime) as store:
            vectors = store.get(model.extractors, [example.image for example in split.test])
        products = model.classifier.kernel(vectors, exact=False)["all"]
        test_labels = np.searchsorted(model.classes, [example.label for example in split.test])
        variants = score_interpretations(
            model.classifier.head, model.training_labels, test_labels, *products
        )
        for name, scores in variants.items():
            predicted = scores.argmax(1).numpy()
            accuracies[name].append(compute_mean_class_accuracy(test_labels, predicted))
    return {name: np.array(values) for name, values in accuracies.items()}


if __name__ == "__main__":
    for run_directory in map(Path, sys.argv[1:]):
        print(run_directory)
        accuracies = measure_accuracies(run_directory)
        for name, values in accuracies.items():
            gains = values - accuracies["Pm"]
            print(
                f"  {name:<28}{values.mean():5.1f}  {gains.mean():+.1f} ± {gains.std(ddof=1):.1f}"
            )
