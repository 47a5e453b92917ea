"""Time and peak memory of subprocesses, as the number of generated 72 px images grows."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from commands import SUBCAT, measure_command

CLASS_COUNT, SIDE = 10, 72


def list_paths(temp_directory, count):
    """Each `count` has a separate directory, so that there are no cache hits."""
    return [temp_directory / str(count) / str(n % CLASS_COUNT) / f"{n}.jpg" for n in range(count)]


def generate_images(temp_directory, count):
    from generated_files import write_jpegs

    write_jpegs(
        list_paths(temp_directory, count),
        [(SIDE, SIDE)] * count,
        [n % CLASS_COUNT for n in range(count)],
    )


def scan_files(temp_directory, count):
    from subcat_torch.data.scan import scan_images

    scan_images(list_paths(temp_directory, count))


def extract_vectors(temp_directory, count):
    from subcat_torch.data.image import ImageRecord
    from subcat_torch.model.serialization import load_model
    from subcat_torch.pipeline.vector_store import VectorStore
    from subcat_torch.utils.runtime import Runtime

    runtime = Runtime.from_device("cpu")
    model = load_model(temp_directory / "model", runtime)
    records = list(map(ImageRecord.from_image, list_paths(temp_directory, count)))
    with VectorStore(runtime) as store:
        store.fill(model.extractors.values(), records)


def measure_stages(temp_directory, counts):
    def run_stage(name, count):
        return measure_command(sys.executable, __file__, count, "--stage", name, temp_directory)

    os.environ["SUBCAT_CACHE"] = str(temp_directory / "cache")
    run_stage("generate", 200)
    measure_command(
        SUBCAT, "fit", temp_directory / "200", "-o", temp_directory / "model", "--set=features=ifv"
    )
    for count in counts:
        os.environ["SUBCAT_CACHE"] = str(temp_directory / f"cache{count}")
        run_stage("generate", count)
        predicted = measure_command(
            SUBCAT, "predict", temp_directory / "model", temp_directory / str(count)
        )
        assert len(predicted.output.splitlines()) == count + 1
        print(f"{count} images: predict {predicted}", end="; ", flush=True)
        print(f"extract {run_stage('extract', count)}", end="; ", flush=True)
        print(f"check {run_stage('check', count)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[1000, 10_000, 50_000])
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        stages = {"generate": generate_images, "check": scan_files, "extract": extract_vectors}
        stages[arguments.stage[0]](Path(arguments.stage[1]), *arguments.counts)
    else:
        with tempfile.TemporaryDirectory() as directory:
            measure_stages(Path(directory), arguments.counts)
