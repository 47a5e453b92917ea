"""Synthetic data for the tests of mixtures, k-means and poolings."""

import numpy as np
import torch

from subcat_torch.ops.gmm import Mixture


def generate_blobs(count=1500, cluster_count=6, dimension_count=5, seed=0, separation=3.0):
    generator = np.random.default_rng(seed)
    labels = generator.integers(cluster_count, size=count)
    deviations = generator.uniform(0.3, 1.5, (cluster_count, dimension_count))[labels]
    centers = separation * generator.normal(size=(cluster_count, dimension_count))[labels]
    return torch.tensor(centers + deviations * generator.normal(size=deviations.shape)).float()


def generate_mixture(component_count, dimension_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = torch.rand(component_count, generator=generator) + 0.1
    means = torch.randn(component_count, dimension_count, generator=generator)
    variances = torch.rand(component_count, dimension_count, generator=generator) + 0.5
    return Mixture(weights / weights.sum(), means, variances)


def convert_tensors(tensors, target):
    """Return a named tuple of tensors on another device, or in another dtype."""
    return type(tensors)._make(tensor.to(target) for tensor in tensors)
