"""Images to Fisher vectors with kornia and plain torch: the baseline on a GPU."""

import torch
import torch.nn.functional as F
from kornia.color import rgb_to_grayscale
from kornia.feature import DenseSIFTDescriptor


@torch.no_grad()
def compute_kornia_fisher_vectors(images, options, encoder):
    """Encode uint8 `images` (B, 3, H, W) on their device, with the codebook of `encoder`."""
    sift = DenseSIFTDescriptor(
        spatial_bin_size=options["bin_size"], stride=options["step"], rootsift=options["root"]
    ).to(images.device)
    (weights, means, variances), (mean, basis) = encoder.mixture, encoder.projection
    constants = weights.log() - (means**2 / variances + variances.log()).sum(1) / 2
    gray, count, first, second = rgb_to_grayscale(images / 255), 0, 0, 0
    for scale in options["scales"]:
        size = [round(side * scale) for side in gray.shape[2:]]
        level = F.interpolate(gray, size, mode="bilinear", antialias=True)
        x = (sift(level).flatten(2).mT - mean) @ basis
        q = (x @ (means / variances).T - (x * x) @ (0.5 / variances).T + constants).softmax(2)
        count, first, second = count + q.sum(1)[..., None], first + q.mT @ x, second + q.mT @ x**2
    u = (first - count * means) / (weights[:, None] * variances).sqrt()
    v = (second - 2 * means * first + count * means**2) / variances - count
    vectors = torch.cat([u, v / (2 * weights[:, None]).sqrt()], 1).flatten(1)
    return F.normalize(vectors.sign() * vectors.abs().sqrt())
