"""Raw patches of pixels as descriptors."""

from collections.abc import Sequence

from torch import Tensor

from subcat_torch.features.descriptors.base import check_positive
from subcat_torch.features.descriptors.windows import (
    MIN_WEBER_NORM,
    WindowDescriptor,
    Windows,
    compute_weber_gain,
    standardize_images,
)


class Patches(WindowDescriptor):
    """The pixels of each square patch in column-major order, with interleaved channels.

    Gray patches are taken from the standardized image and scaled by Weber's law. RGB patches keep
    their values in [0, 1], because either normalization would remove color information. See
    `LocalDescriptor` for inputs and outputs.

    Args:
        side: The side of a patch, in pixels.
        rgb: Whether a patch has 3·side² color entries. Otherwise it has side² gray ones.
        step: Pixels between adjacent patches.
        scales: The factor on the image's size for each level.
    """

    def __init__(
        self, side: int = 3, rgb: bool = False, step: int = 1, scales: Sequence[float] = (1.0,)
    ):
        check_positive(side=side)
        super().__init__(side**2 * (3 if rgb else 1), Windows(side, step), scales, rgb)

    def _prepare_level(self, level: Tensor) -> Tensor:
        return level if self.rgb else standardize_images(level)

    def _describe_strip(self, strip: Tensor) -> Tensor:
        side, step, _ = self.windows
        # With the pixel columns of a row of patches concatenated, each patch is contiguous.
        planes = [plane for row in strip.unfold(2, side, step).unbind(4) for plane in row.unbind(1)]
        columns = strip.new_empty(*planes[0].shape, len(planes))
        for index, plane in enumerate(planes):
            columns[..., index] = plane
        patches = columns.flatten(2).unfold(2, self.size, step * self.size // side).contiguous()
        if self.rgb:
            return patches
        squares = strip[:, 0].square().unfold(1, side, step).sum(3).unfold(2, side, step).sum(3)
        if squares.requires_grad:  # the square root has no derivative at 0
            squares = squares.clamp(min=MIN_WEBER_NORM**2)
        return patches * compute_weber_gain(squares.sqrt())[..., None]
