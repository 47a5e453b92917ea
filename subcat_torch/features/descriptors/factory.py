"""Build a local descriptor from its settings."""

from subcat_torch.config.descriptors import DescriptorSettings
from subcat_torch.features.descriptors.base import LocalDescriptor
from subcat_torch.features.descriptors.filter_banks import MR8, LeungMalik
from subcat_torch.features.descriptors.lbp import InvariantLBP, UniformLBP
from subcat_torch.features.descriptors.patches import Patches
from subcat_torch.features.descriptors.sift import DenseSIFT

# Keyed by `kind`. The other fields of a kind's settings are keywords of its constructor.
DESCRIPTOR_CLASSES: dict[str, type[LocalDescriptor]] = {
    "sift": DenseSIFT,
    "lm": LeungMalik,
    "mr8": MR8,
    "patch": Patches,
    "lbp": InvariantLBP,
    "lbp_vq": UniformLBP,
}


def build_descriptor(settings: DescriptorSettings, use_fused_kernels: bool) -> LocalDescriptor:
    """Return the descriptor that `settings` specifies.

    Args:
        settings: The validated `descriptor` section of a feature.
        use_fused_kernels: Whether the descriptor may run on Numba or Triton, if it has kernels.
    """
    descriptor_class = DESCRIPTOR_CLASSES[settings.kind]
    options = settings.model_dump(exclude={"kind"})
    if descriptor_class.has_fused_kernels:
        options["fused"] = use_fused_kernels
    return descriptor_class(**options)
