"""The baseline: Song's classifier on a BLAS Gram matrix, LIBSVM and scikit-learn's clustering.

scikit-learn's SVC is LIBSVM without a copy through Python. The rest is NumPy, over all queries
at once where possible.
"""

import numpy as np
from sklearn.cluster import spectral_clustering
from sklearn.svm import SVC, OneClassSVM

P, LAMBDA, M, BETA, C, SUBCATEGORY_SIZE = 15, 0.01, 6, 0.2, 1.6, 20


def compute_probabilities(gram, labels, cross):
    model = SVC(C=C, kernel="precomputed", probability=True, random_state=0)
    return model.fit(gram, labels).predict_proba(cross)


def compute_code(atoms, cross, norm):
    local = atoms - cross[:, None] - cross + norm
    z = np.linalg.solve(local + LAMBDA * np.diag(local.diagonal() ** 0.5), np.ones(len(cross)))
    return z / z.sum()


def find_subcategories(block):
    z, distances = np.zeros_like(block), block.diagonal() - 2 * block
    for i, neighbors in enumerate(distances.argsort(1)[:, 1 : P + 1]):
        z[i, neighbors] = compute_code(
            block[np.ix_(neighbors, neighbors)], block[i, neighbors], block[i, i]
        )
    return spectral_clustering(
        abs(z) + abs(z).T, n_clusters=len(z) // SUBCATEGORY_SIZE, random_state=0
    )


def compute_averaging_weights(block, cross, skip=0):
    """Return uniform weights on the M members nearest to each query."""
    nearest = (block.diagonal() - 2 * cross).argsort(1)[:, skip : skip + M]
    weights = np.zeros_like(cross)
    np.put_along_axis(weights, nearest, 1 / nearest.shape[1], 1)
    return weights


def compute_center(block):
    """Solve the minimum enclosing ball, as a one-class SVM on products shifted by the norms."""
    if len(block) == 1:
        return np.ones(1)
    weights = compute_averaging_weights(block, block, skip=1)
    inner = weights @ block @ weights.T
    shifted = inner - (inner.diagonal()[:, None] + inner.diagonal()) / 2 + 1
    ball = OneClassSVM(kernel="precomputed", nu=1 / len(block), tol=1e-6).fit(shifted)
    return ball.dual_coef_[0] @ weights[ball.support_] / ball.dual_coef_.sum()


def classify_vectors(x, y, queries):
    """Return Eq. 7's scores."""
    gram, cross = (x @ x.T).astype(float), (queries @ x.T).astype(float)
    scores, norms = compute_probabilities(gram, y, cross), gram.diagonal()
    members, subcategory_classes, mixed, quality, weights, mean_distances = ([] for _ in range(6))
    for label in np.unique(y):
        class_indices, other_indices = np.flatnonzero(y == label), np.flatnonzero(y != label)
        assignment = find_subcategories(gram[np.ix_(class_indices, class_indices)])
        for member_indices in (class_indices[assignment == k] for k in np.unique(assignment)):
            rows = np.r_[member_indices, other_indices]
            block = gram[np.ix_(member_indices, member_indices)]
            is_member = np.arange(len(rows)) < len(member_indices)
            between = compute_probabilities(
                gram.take(rows, 0).take(rows, 1), is_member, cross.take(rows, 1)
            )
            query_weights = compute_averaging_weights(block, cross[:, member_indices])
            offsets = query_weights - compute_center(block)
            within = np.exp(-np.sqrt((offsets @ block * offsets).sum(1).clip(0)))
            distances = norms[member_indices, None] + norms - 2 * gram[member_indices]
            diameter = max(distances[:, member_indices].max(), 1e-12)
            quality.append(np.sqrt(distances[:, other_indices].min() / diameter))
            mixed.append(BETA * between[:, 1] + (1 - BETA) * within)
            mean_distances.append(
                ((query_weights @ block - 2 * cross[:, member_indices]) * query_weights).sum(1)
            )
            members.append(member_indices)
            subcategory_classes.append(label)
            weights.append(query_weights)
    terms = np.transpose(mixed) * quality / np.mean(quality)
    for t, closest in enumerate(np.argsort(mean_distances, 0)[:P].T):
        images = [members[j][weights[j][t] > 0] for j in closest]
        mean_weights = np.repeat(np.diag([1 / len(i) for i in images]), list(map(len, images)), 1)
        images = np.concatenate(images)
        atoms = mean_weights @ gram[np.ix_(images, images)] @ mean_weights.T
        w = compute_code(atoms, mean_weights @ cross[t, images], queries[t] @ queries[t])
        np.add.at(scores[t], np.take(subcategory_classes, closest), w * terms[t, closest])
    return scores
