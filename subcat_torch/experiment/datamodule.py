"""LightningDataModules: batches of images for extraction, and batches of vectors for a split.

Images are decoded on threads. No DataLoader has worker processes, so none needs shared memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from subcat_torch.data.image import ImageRecord
from subcat_torch.model.attribute_feature import Extractor
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.pipeline.extract import HostBatch, load_batches
from subcat_torch.pipeline.results import BLOCK_ROWS
from subcat_torch.pipeline.vector_store import VectorStore

type RecordBatch = tuple[list[ImageRecord], ImageBatch]


class ImageBatchDataset(IterableDataset):
    """The decoded `images`, in batches that suit `device`. The batches are in host memory."""

    def __init__(
        self, images: Sequence[ImageRecord], mosaic_side: int | None, device: torch.device
    ):
        self.images, self.mosaic_side, self.device = images, mosaic_side, device

    def __iter__(self) -> Iterator[tuple[list[ImageRecord], HostBatch]]:
        return iter(load_batches(self.images, self.mosaic_side, self.device))


class ImageDataModule(LightningDataModule):
    """The images that this rank encodes. The arguments are those of `ImageBatchDataset`."""

    def __init__(
        self, images: Sequence[ImageRecord], mosaic_side: int | None, device: torch.device
    ):
        super().__init__()
        self.dataset = ImageBatchDataset(images, mosaic_side, device)

    def predict_dataloader(self) -> DataLoader:
        """Return a loader of records with their pixels."""
        return _create_loader(self.dataset)

    def transfer_batch_to_device(
        self, batch: tuple[list[ImageRecord], HostBatch], device: torch.device, dataloader_idx: int
    ) -> RecordBatch:
        """Upload the pixels."""
        return batch[0], batch[1].to(self.dataset.device)


class VectorBatchDataset(Dataset):
    """Item i has the vectors of `BLOCK_ROWS` consecutive images: feature name -> (B, D)."""

    def __init__(
        self, store: VectorStore, extractors: Mapping[str, Extractor], images: Sequence[ImageRecord]
    ):
        self.store, self.extractors, self.images = store, extractors, images

    def __len__(self) -> int:
        return -(-len(self.images) // BLOCK_ROWS)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = index * BLOCK_ROWS
        return self.store.get(self.extractors, self.images[start : start + BLOCK_ROWS])


class SplitDataModule(LightningDataModule):
    """The vectors of one split, in the order of its images.

    Args:
        store: The source of the vectors.
        extractors: The split's extractors, by feature name.
        train_images: The training images, followed by their rotated copies.
        test_images: The test images.
    """

    def __init__(
        self,
        store: VectorStore,
        extractors: Mapping[str, Extractor],
        train_images: Sequence[ImageRecord],
        test_images: Sequence[ImageRecord],
    ):
        super().__init__()
        self.train_dataset = VectorBatchDataset(store, extractors, train_images)
        self.test_dataset = VectorBatchDataset(store, extractors, test_images)

    def train_dataloader(self) -> DataLoader:
        """Return a loader of the training vectors."""
        return _create_loader(self.train_dataset)

    def test_dataloader(self) -> DataLoader:
        """Return a loader of the test vectors."""
        return _create_loader(self.test_dataset)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Return `batch`, which the store has put on the device."""
        return batch


def _create_loader(batches: Dataset) -> DataLoader:
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
