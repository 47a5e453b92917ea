"""Song et al.'s Eq. 2 to 9, one image at a time, in float64 feature space.

It shares no code with the package. The SVMs are LIBSVM's, through scikit-learn.
"""

from itertools import combinations

import numpy as np
from numpy.linalg import norm
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.svm import SVC

P, LAMBDA, M, BETA, C = 15, 0.01, 6, 0.2, 1.6


def compute_locality_code(x, atoms):
    """Eq. 3 and 8."""
    distances = norm(atoms - x, axis=1)
    nearest = np.argsort(distances)[:P]
    shifted = atoms[nearest] - x
    z = np.linalg.solve(
        shifted @ shifted.T + LAMBDA * np.diag(distances[nearest]), np.ones(len(nearest))
    )
    code = np.zeros(len(atoms))
    code[nearest] = z / z.sum()
    return code


def compute_affinity(x):
    z = [np.insert(compute_locality_code(x[i], np.delete(x, i, 0)), i, 0) for i in range(len(x))]
    return (np.abs(z) + np.abs(z).T) / 2


def cluster_class(x, count):
    a = compute_affinity(x)
    leading = np.linalg.eigh(a / np.sqrt(np.outer(a.sum(1), a.sum(1))))[1][:, -count:]
    points = leading / norm(leading, axis=1, keepdims=True)
    return KMeans(count, n_init=10, random_state=0).fit_predict(points)


def average_nearest(x, members):
    return members[np.argsort(norm(members - x, axis=1))[:M]].mean(0)


def compute_svdd_center(members, penalty=C):
    """Eq. 5 and 6."""
    points = np.array([average_nearest(x, np.delete(members, i, 0)) for i, x in enumerate(members)])
    squares = norm(points, axis=1) ** 2
    solution = minimize(
        lambda a: norm(a @ points) ** 2 - a @ squares,
        np.full(len(points), 1 / len(points)),
        jac=lambda a: 2 * points @ (a @ points) - squares,
        bounds=[(0, penalty)] * len(points),
        constraints={"type": "eq", "fun": lambda a: a.sum() - 1},
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    return solution.x @ points


def predict_platt_svm(x, positive, folds, queries):
    def compute_decisions(is_train, test_x):
        model = SVC(C=C, kernel="linear", tol=1e-6).fit(x[is_train], positive[is_train])
        return model.decision_function(test_x)

    held_out = np.empty(len(x))
    for fold in np.unique(folds):
        held_out[folds == fold] = compute_decisions(folds != fold, x[folds == fold])
    t = np.where(positive, (positive.sum() + 1) / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
    a, b = minimize(
        lambda p: np.sum(np.logaddexp(0, p[0] * held_out + p[1]) - t * (p[0] * held_out + p[1])),
        [0, 0],
    ).x
    return expit(a * compute_decisions(folds >= 0, queries) + b)


def predict_multiclass(x, y, folds, queries):
    k = y.max() + 1
    r = np.zeros((len(queries), k, k))
    for a, b in combinations(range(k), 2):
        pair = (y == a) | (y == b)
        r[:, a, b] = predict_platt_svm(x[pair], y[pair] == a, folds[pair], queries)
        r[:, b, a] = 1 - r[:, a, b]
    coupled = []
    for pair_probabilities in r:
        system = np.ones((k + 1, k + 1))
        system[:k, :k], system[k, k] = (
            np.diag((pair_probabilities**2).sum(0)) - pair_probabilities * pair_probabilities.T,
            0,
        )
        coupled.append(np.linalg.solve(system, np.eye(k + 1)[k])[:k])
    return np.array(coupled)


def compute_quality(members, other_classes):
    """Eq. 9."""
    return (
        norm(members[:, None] - other_classes, axis=2).min()
        / norm(members[:, None] - members, axis=2).max()
    )


def compute_scores(x, y, folds, queries):
    """Return Pm, and the scores of Fig. 5's variants and of Eq. 7 by name."""
    subcategories = []
    for label in np.unique(y):
        indices = np.flatnonzero(y == label)
        clusters = cluster_class(x[indices], len(indices) // 20)
        subcategories += [(label, indices[clusters == k]) for k in np.unique(clusters)]

    q = np.array([compute_quality(x[members], x[y != label]) for label, members in subcategories])
    q /= q.mean()
    centers = np.array([compute_svdd_center(x[members]) for _, members in subcategories])
    between = []
    for label, members in subcategories:
        is_member = np.isin(np.arange(len(y)), members)
        is_included = is_member | (y != label)
        between.append(
            predict_platt_svm(x[is_included], is_member[is_included], folds[is_included], queries)
        )

    pm = predict_multiclass(x, y, folds, queries)
    scores = {name: pm.copy() for name in ("between", "within", "contribution", "quality", "fused")}
    for row, (query, pb) in enumerate(zip(queries, np.transpose(between), strict=True)):
        approximations = np.array(
            [average_nearest(query, x[members]) for _, members in subcategories]
        )
        pw = np.exp(-norm(approximations - centers, axis=1))
        w, mixed = compute_locality_code(query, approximations), BETA * pb + (1 - BETA) * pw
        variants = w * q * pb, w * q * pw, w * mixed, q * mixed, w * q * mixed
        for total, terms in zip(scores.values(), variants, strict=True):
            np.add.at(total[row], [label for label, _ in subcategories], terms)
    return pm, scores
