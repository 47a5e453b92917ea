"""LightningModules: feature extraction for all splits, and the fit and test of one split."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor
from tqdm import tqdm

from subcat_torch.data.image import ImageRecord
from subcat_torch.experiment.datamodule import ImageDataModule, RecordBatch
from subcat_torch.experiment.distributed import DistributedContext
from subcat_torch.experiment.protocols import Split
from subcat_torch.experiment.trainer import create_trainer, silence_lightning
from subcat_torch.model.attribute_feature import Extractor
from subcat_torch.model.texture_model import TextureModel, get_mosaic_side
from subcat_torch.pipeline.fit import FitDriver
from subcat_torch.pipeline.results import BlockResult, FitSummary, SplitResult, predict_block
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.progress import create_progress_bar


class ExtractionModule(LightningModule):
    """Encodes images with the extractors of all splits, computing local features once."""

    def __init__(self, store: VectorStore, extractors: Sequence[Extractor]):
        super().__init__()
        self.store = store
        # Not submodules: each rank has loaded them, so DDP need not broadcast or move them.
        self.extractors = list(extractors)

    def predict_step(self, batch: RecordBatch) -> dict[str, Tensor]:
        """Return the batch's vectors of shape (B, D), by the store's key of each extractor."""
        return self.store.encode(self.extractors, *batch)


class VectorWriter(BasePredictionWriter):
    """Adds the vectors of each batch to a store, which writes them to the cache in shards."""

    def __init__(self, store: VectorStore, progress_bar: tqdm | None = None):
        super().__init__(write_interval="batch")
        self.store, self.progress_bar = store, progress_bar

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: dict[str, Tensor],
        batch_indices: Sequence[int] | None,
        batch: RecordBatch,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store the result of `ExtractionModule.predict_step`."""
        self.store.add(batch[0], prediction)
        if self.progress_bar is not None:
            self.progress_bar.update(len(batch[0]))


def run_extraction(
    store: VectorStore,
    extractors: Sequence[Extractor],
    images: Sequence[ImageRecord],
    context: DistributedContext,
) -> None:
    """Put the vectors of all `images` in the cache, encoding each image on exactly one rank."""

    @cache  # `fill` encodes in portions, and each new Trainer scans the installed packages
    def get_trainer(bar: tqdm | None) -> Trainer:
        return create_trainer(context, [VectorWriter(store, bar)])

    def encode_images(missing_images: Sequence[ImageRecord], bar: tqdm | None = None) -> None:
        mosaic_side = get_mosaic_side(extractors)
        data = ImageDataModule(missing_images, mosaic_side, context.runtime.device)
        with silence_lightning():
            module = ExtractionModule(store, extractors)
            get_trainer(bar).predict(module, data, return_predictions=False)

    if context.world_size == 1:
        store.fill(extractors, images, encode_images)  # concurrent jobs divide the images
        return
    missing_images = store.find_missing(extractors, context.select_shard(images))
    context.wait_for_all_ranks()  # the Trainer's own barriers have the shorter join timeout
    is_hidden = not context.is_rank_zero
    with create_progress_bar("Features", len(missing_images), "image", disable=is_hidden) as bar:
        encode_images(missing_images, bar)
    store.flush()
    context.wait_for_all_ranks()


class SplitModule(LightningModule):
    """The `TextureModel` of one split. Its head is solved directly, so there is no optimizer.

    Args:
        split: The split, with prepared images.
        ablate: Whether the test also scores the variants of Song's Fig. 5.

    Attributes:
        model: Set by `Trainer.fit` after `from_driver`, or by `from_model`.
        result: Set by `Trainer.test`.
    """

    model: TextureModel
    result: SplitResult
    _driver: FitDriver
    _index: int
    _fit_summary: FitSummary

    def __init__(self, split: Split, ablate: bool):
        super().__init__()
        self.automatic_optimization = False
        self.split, self.ablate = split, ablate
        self._train_vectors: dict[str, Tensor] = {}
        self._collected_count = 0
        self._test_blocks: list[BlockResult] = []

    @classmethod
    def from_driver(cls, split: Split, ablate: bool, driver: FitDriver, index: int) -> Self:
        """Return a module that fits a model on training set `index` of `driver`."""
        module = cls(split, ablate)
        module._driver, module._index = driver, index
        return module

    @classmethod
    def from_model(cls, split: Split, ablate: bool, model: TextureModel) -> Self:
        """Return a module that tests a fitted `model`."""
        module = cls(split, ablate)
        module.model, module._fit_summary = model, FitSummary.from_model(model)
        return module

    def configure_optimizers(self) -> None:
        """Return no optimizer."""

    def training_step(self, batch: Mapping[str, Tensor]) -> None:
        """Copy a batch of vectors, by feature name, into the training matrices."""
        start = self._collected_count
        for name, vectors in batch.items():
            if name not in self._train_vectors:
                row_count = len(self._driver.training_sets[self._index].list_images())
                self._train_vectors[name] = vectors.new_empty(row_count, vectors.shape[1])
            self._collected_count = start + len(vectors)
            self._train_vectors[name][start : self._collected_count] = vectors

    def on_train_epoch_end(self) -> None:
        """Fit the kernel and the head on the collected vectors."""
        vectors, self._train_vectors, self._collected_count = self._train_vectors, {}, 0
        self.model, held_out = self._driver.fit_model(self._index, vectors)
        self._fit_summary = FitSummary.from_model(self.model, held_out)

    def test_step(self, batch: Mapping[str, Tensor]) -> None:
        """Classify a batch of vectors, by feature name."""
        self._test_blocks.append(predict_block(self.model, batch, self.ablate))

    def on_test_epoch_end(self) -> None:
        """Compute the split's metrics, and log them with the split's number as the step."""
        blocks, self._test_blocks = self._test_blocks, []
        number = self.split.number
        self.result = SplitResult.from_blocks(number, self.split.test, blocks, self._fit_summary)
        for logger in self.loggers:  # `self.log` would round to float32
            logger.log_metrics(self.result.metrics, step=number)
