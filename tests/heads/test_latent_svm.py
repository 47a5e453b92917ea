"""The latent SVM of Song's Fig. 6."""

import numpy as np
import torch
from head_helpers import fit_classifier, generate_clustered_vectors, predict_arrays
from sklearn.svm import SVC

from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.clustering import SubcategoryAssignment
from subcat_torch.heads.latent_svm import refine_subcategories


def build_latent_settings(**changes):
    return compose_settings({"classifier": "latent_svm"}).classifier.model_copy(update=changes)


def test_latent_svm_scores_a_class_by_its_maximum_svm(device):
    x, y, queries, _ = generate_clustered_vectors([60, 60, 40], noise=1.5)
    classifier = fit_classifier(x, y, build_latent_settings(), device)
    assignment, classes = (
        buffer.cpu().numpy() for buffer in classifier.head.subcategories.buffers()
    )
    decisions = []
    for index, label in enumerate(classes):
        is_included = (assignment == index) | (y != label)
        svm = SVC(C=1.6, kernel="linear").fit(x[is_included], assignment[is_included] == index)
        decisions.append(svm.decision_function(queries))
    best = np.stack([np.max(np.array(decisions)[classes == c], 0) for c in range(3)], 1)
    np.testing.assert_allclose(
        predict_arrays(classifier, queries).scores, 1 / (1 + np.exp(-2 * best)), atol=3e-3
    )


def test_refinement_assigns_images_to_their_modes(device):
    x, y, *_ = generate_clustered_vectors([60, 60], mode_count=2, noise=0.5)
    modes = 2 * y + np.arange(120) % 2
    start = modes ^ (np.arange(120) % 15 == 0)
    gram, start, classes = (torch.tensor(v, device=device) for v in (x @ x.T, start, [0, 0, 1, 1]))
    refined = refine_subcategories(gram, SubcategoryAssignment(start, classes), 1.6, 5)
    assert refined.assignment.tolist() == modes.tolist()
