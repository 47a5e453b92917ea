"""Texture recognition by subcategory fusion. Names load on first use, and torch with them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from subcat_torch.errors import InputError

if TYPE_CHECKING:
    from subcat_torch.api import TextureClassifier
    from subcat_torch.features.descriptors.sift import DenseSIFT
    from subcat_torch.features.extractor import FeatureExtractor
    from subcat_torch.features.fisher import FisherEncoder
    from subcat_torch.features.gmm import GaussianMixture
    from subcat_torch.heads.estimator import SubcategoryClassifier
    from subcat_torch.heads.prediction import Prediction
    from subcat_torch.model.texture_model import TextureModel

__version__ = "0.5.0"
__all__ = [
    "DenseSIFT",
    "FeatureExtractor",
    "FisherEncoder",
    "GaussianMixture",
    "InputError",
    "Prediction",
    "SubcategoryClassifier",
    "TextureClassifier",
    "TextureModel",
]

_MODULES = {
    "DenseSIFT": "features.descriptors.sift",
    "FeatureExtractor": "features.extractor",
    "FisherEncoder": "features.fisher",
    "GaussianMixture": "features.gmm",
    "Prediction": "heads.prediction",
    "SubcategoryClassifier": "heads.estimator",
    "TextureClassifier": "api",
    "TextureModel": "model.texture_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
