"""The Python estimator: images in, classes out."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from subcat_torch.config.compose import CUSTOM_MODULE, CUSTOM_PRESETS, compose_settings
from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageInput, ImageSource, create_sources
from subcat_torch.errors import InputError
from subcat_torch.features.module_state import disable_autocast
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.serialization import load_model, save_model
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.fit import check_image_count, fit_single_model
from subcat_torch.pipeline.predict import Vectors, classify_vectors, encode_sources, stack_vectors
from subcat_torch.pipeline.training_set import Example, TrainingSet, scan_for_model
from subcat_torch.utils.runtime import Runtime

type AnyPath = str | PathLike[str]
type Images = Iterable[ImageInput]


@contextmanager
def _reset_torch_modes() -> Iterator[None]:
    """A caller's autocast or inference mode must not affect the results or the fitted state."""
    with ExitStack() as stack, torch.inference_mode(False):
        for device_type in ("cpu", "cuda"):
            stack.enter_context(disable_autocast(torch.device(device_type)))
        yield


class TextureClassifier:
    """A texture classifier with scikit-learn's interface.

    Wherever a method takes `paths`, each image may be a path, the bytes of an image file, a PIL
    image, a NumPy array (H, W) or (H, W, C), or a tensor (H, W) or (C, H, W). Colors are RGB.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N".
        fused: Whether to use the Numba and Triton kernels instead of plain torch.
        **settings: The model's keys of train.py, such as `features="ifv"` or
            `codebook={"components": 32}`. `descriptor` and `backbone` may also be an `nn.Module`.

    Example:
        >>> classifier = TextureClassifier(experiment="fast").fit(paths, labels)
        >>> classifier.classify(new_paths).labels
    """

    settings: ModelSettings
    runtime: Runtime
    _modules: dict[str, nn.Module]
    _parameters: dict[str, Any]

    def __init__(self, *, device: str | torch.device = "auto", fused: bool = True, **settings: Any):
        self._configure({"device": device, "fused": fused} | settings)
        self._model: TextureModel | None = None
        self._is_loaded = False

    @property
    def model_(self) -> TextureModel:
        """The fitted model, an `nn.Module` on tensors."""
        if self._model is None:
            raise NotFittedError("This TextureClassifier has not been fitted. Call fit or load.")
        return self._model

    @property
    def classes_(self) -> NDArray:
        """The labels, in the order of `predict_proba`'s columns."""
        return self.model_.classes

    @_reset_torch_modes()
    def fit(
        self, paths: Images, labels: Sequence[Any], groups: Sequence[Any] | None = None
    ) -> Self:
        """Fit the features and the classifier.

        Args:
            paths: N images.
            labels: N strings or integers.
            groups: Each image's specimen, as strings or integers. A specimen stays in one fold.

        Returns:
            This classifier.
        """
        sources = _list_sources(paths)
        labels = _validate_names("labels", labels, len(sources))
        group_ids = [source.path or index for index, source in enumerate(sources)]
        if groups is not None:
            group_ids = _validate_names("groups", groups, len(sources))
        if len(set(labels)) < 2:
            raise InputError(f"labels: expected at least two classes, got only {labels[0]!r}.")
        check_image_count(self.settings, self.runtime, len(sources))
        # A loaded model may have an earlier version.
        self.settings = self.settings.model_copy(update={"decoding_version": DECODING_VERSION})
        scan = scan_for_model(sources, self.settings, device=self.runtime.device)
        examples = [Example(scan.records[i], labels[i], group_ids[i]) for i in range(len(sources))]
        training = TrainingSet.from_examples(examples, scan, self.settings)
        self._model = fit_single_model(self.settings, training, self.runtime, self._modules)
        return self

    @_reset_torch_modes()
    def classify(self, paths: Images) -> Prediction:
        """Compute everything that the model predicts, in one pass over N images.

        Returns:
            A `Prediction` of arrays: `labels` (N,) from `classes_`, `probabilities` (N, classes),
            and `novelty` (N,), which is NaN if the model cannot measure it.
        """
        rows: Any = classify_vectors(self.model_, self._encode(paths))
        prediction = Prediction._make(map(np.stack, zip(*rows, strict=True)))
        return prediction._replace(labels=self.classes_[prediction.labels])

    def predict(self, paths: Images) -> NDArray:
        """Return the labels (N,) of N images."""
        return self.classify(paths).labels

    def predict_proba(self, paths: Images) -> NDArray[np.float64]:
        """Return calibrated probabilities (N, classes), with columns in the order of `classes_`."""
        return self.classify(paths).probabilities

    def novelty(self, paths: Images) -> NDArray[np.float64]:
        """Return scores (N,) in [0, 1]. Images of the known classes exceed 1 − r at the rate r."""
        self.model_.classifier.get_novelty_threshold(1)  # raises if the model has no novelty
        return self.classify(paths).novelty

    @_reset_torch_modes()
    def embed(self, paths: Images) -> NDArray[np.float32]:
        """Return unit vectors (N, D) that concatenate the weighted features."""
        return self.model_.join_vectors(stack_vectors(list(self._encode(paths)))).cpu().numpy()

    def score(
        self, paths: Images, labels: Sequence[Any], sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the fraction of images whose label is predicted, weighted by `sample_weight`."""
        sources = _list_sources(paths)
        expected = _validate_names("labels", labels, len(sources))
        if isinstance(expected[0], str) != isinstance(self.classes_[0], str):
            example = self.classes_[0].item()
            raise InputError(f"labels: expected the type of {example!r}, got {expected[0]!r}.")
        is_correct = [a == b for a, b in zip(self.predict(sources).tolist(), expected, strict=True)]
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        return float(np.average(is_correct, weights=weights))

    @_reset_torch_modes()
    def save(self, path: AnyPath, with_backbone: bool = False) -> None:
        """Write one model file.

        Args:
            path: The file. An existing one is replaced only if it is a model.
            with_backbone: Also store the networks' weights. A model loaded with them keeps them.
        """
        save_model(self.model_, Path(path), with_backbone)

    @classmethod
    @_reset_torch_modes()
    def load(
        cls,
        path: AnyPath,
        device: str | torch.device = "auto",
        fused: bool = True,
        backbone_weights: AnyPath | None = None,
        range: float | tuple[float, float] | None = None,
        descriptor: nn.Module | None = None,
        backbone: nn.Module | None = None,
    ) -> Self:
        """Read a model file of any release.

        Args:
            path: The file.
            device: As for the constructor.
            fused: As for the constructor.
            backbone_weights: The current location of the backbone's weights, if they have moved.
            range: For images deeper than 8 bits on another scale than the training images.
            descriptor: For a model fitted with a custom descriptor, a module of that architecture.
                A copy of it gets the weights in the file.
            backbone: The same for a custom backbone.

        Returns:
            A fitted classifier.
        """
        classifier = cls(device=device, fused=fused)
        weights = None if backbone_weights is None else Path(backbone_weights)
        classifier._modules = _select_modules({"descriptor": descriptor, "backbone": backbone})
        model = load_model(Path(path), classifier.runtime, weights, range, classifier._modules)
        classifier._model, classifier.settings, classifier._is_loaded = model, model.settings, True
        return classifier

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's keywords."""
        return dict(self._parameters)

    def set_params(self, **parameters: Any) -> Self:
        """Change keywords for the next `fit`. `classifier__C` stands for `classifier.C`."""
        parameters = {name.replace("__", "."): value for name, value in parameters.items()}
        if not self._is_loaded:
            self._configure(self._parameters | parameters)
        elif names := sorted(set(parameters) - {"device", "fused"}):
            raise InputError(
                f"A loaded model keeps its settings: expected device or fused, got {names[0]}."
                " Create a new TextureClassifier instead."
            )
        else:
            self.runtime = Runtime.from_device(**self._parameters | parameters)
            self._parameters = self._parameters | parameters
        return self

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._parameters.items())
        return f"{type(self).__name__}({arguments})"

    # scikit-learn's protocol, without its base classes, whose import would slow every prediction.
    def __sklearn_clone__(self) -> Self:
        clone = copy.copy(self)
        clone._model = None
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        inputs = InputTags(one_d_array=True, three_d_array=True, string=True)
        return Tags("classifier", TargetTags(True), None, ClassifierTags(), input_tags=inputs)

    def _configure(self, parameters: dict[str, Any]) -> None:
        """Validate all of `parameters` before changing anything."""
        modules = _select_modules(parameters)
        overrides: dict[str, Any] = parameters | dict.fromkeys(modules, CUSTOM_MODULE)
        runtime = Runtime.from_device(overrides.pop("device"), overrides.pop("fused"))
        settings = compose_settings(overrides)
        for role in modules:
            if not any(role in f.custom_roles for f in settings.active_features.values()):
                raise InputError(
                    f"{role}: none of the features {', '.join(settings.active_features)} uses"
                    " this module. Set `features` to one that does."
                )
        self.settings, self.runtime = settings, runtime
        self._modules, self._parameters = modules, parameters

    def _encode(self, paths: Images) -> Iterator[Vectors]:
        for result in encode_sources(self.model_, _list_sources(paths), "Features"):
            if isinstance(result, ImageDecodeError):
                raise result
            yield result


class NotFittedError(InputError, AttributeError):
    """The classifier has no model yet. As in scikit-learn, `hasattr` then returns False."""


def _list_sources(images: Images) -> list[ImageSource]:
    if not (sources := create_sources(images)):
        raise InputError("images: expected at least 1 image, got 0.")
    return [ImageSource(source.path.expanduser()) if source.path else source for source in sources]


def _select_modules(parameters: dict[str, Any]) -> dict[str, nn.Module]:
    candidates = {role: parameters.get(role) for role in CUSTOM_PRESETS}
    return {role: value for role, value in candidates.items() if isinstance(value, nn.Module)}


def _validate_names(parameter: str, values: Any, image_count: int) -> list[Any]:
    names = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if len(names) != image_count:
        raise InputError(f"There are {image_count} images but {len(names)} {parameter}.")
    if not any(all(isinstance(name, kind) for name in names) for kind in (str, int)):
        kinds = ", ".join(sorted({type(name).__name__ for name in names}))
        raise InputError(f"The {parameter} must be all strings or all integers, not {kinds}.")
    return names
