"""Extraction through Lightning's prediction loop."""

from helpers import generate_grain

from subcat_torch.cache.writer import MIN_CHUNK_KEYS
from subcat_torch.config.compose import compose_settings
from subcat_torch.data.image import ImageRecord
from subcat_torch.experiment.distributed import DistributedContext
from subcat_torch.experiment.module import run_extraction
from subcat_torch.model.factory import build_extractor, build_local_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime


def test_one_trainer_encodes_every_portion_of_the_images():
    runtime, feature = (
        Runtime.from_device("cpu"),
        compose_settings({"features": "lbp"}).features["lbp"],
    )
    extractor = build_extractor(feature, build_local_model(feature, runtime, {}), {}, runtime)
    images = [ImageRecord.from_image(generate_grain(0, n, 20)) for n in range(2 * MIN_CHUNK_KEYS)]
    with VectorStore(runtime) as store:
        assert store.find_missing([extractor], images) == images
        run_extraction(store, [extractor], images, DistributedContext(runtime))
        assert store.find_missing([extractor], images) == []
