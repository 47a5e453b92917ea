"""The `subcat` command: parse the arguments, dispatch, and resolve the inputs that they name.

Everything but the parser is imported when it is needed, so that `--help` loads neither NumPy
nor torch.
"""

import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from subcat_torch import __version__
from subcat_torch.cli.output import (
    configure_garbage_collector,
    handle_broken_pipe,
    handle_cli_errors,
)
from subcat_torch.errors import InputError
from subcat_torch.utils.files import write_atomically

if TYPE_CHECKING:
    from subcat_torch.utils.runtime import Runtime

logger = logging.getLogger(__name__)

PRESETS = ("classic", "fast", "default", "best")
HYDRA_ENTRY_POINTS = {"train": "train", "eval": "evaluate"}  # functions of cli.hydra_main
MIN_TILE_SIDE = 16  # pixels
DEMO_IMAGES_PER_CLASS = 60  # enough for three subcategories


def main() -> None:
    """Run the command that `sys.argv` names."""
    if len(sys.argv) > 1 and sys.argv[1] in HYDRA_ENTRY_POINTS:
        entry_point = HYDRA_ENTRY_POINTS[sys.argv.pop(1)]
        getattr(import_module("subcat_torch.cli.hydra_main"), entry_point)()
        return
    arguments = build_parser().parse_args()
    from subcat_torch.utils.progress import configure_logging

    configure_logging()
    configure_garbage_collector()
    # Independent of the locale, and valid for file names that are not UTF-8.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    with handle_cli_errors(flags=vars(arguments)), handle_broken_pipe():
        if arguments.command == "demo":
            _write_demo_images(arguments.directory)
        else:
            import_module(f"subcat_torch.cli.{arguments.command}").run(arguments)


def list_images(path: Path) -> list[Path]:
    """Return the images under a directory. Any other path is returned as is, with any suffix."""
    from subcat_torch.data.dataset import is_image, walk_files

    if not path.is_dir():
        return [path]
    image_paths = list(filter(is_image, walk_files(path)))
    if not image_paths:
        raise InputError(f"There are no images under {path}.")
    return image_paths


def list_labeled_images(source: Path, encoding: str | None) -> list[tuple[Path, str]]:
    """Return the (path, label) pairs of a directory of class directories, or of a CSV file."""
    from subcat_torch.data.layouts import read_labeled_images

    dataset = read_labeled_images(source, encoding)
    if note := dataset.describe_ignored_images():
        logger.warning(note)
    return list(zip(dataset.paths, dataset.labels, strict=True))


def resolve_attribute_model(arguments: Namespace, runtime: "Runtime") -> Path:
    """Return the path of `--model`, or else of the default model, which is fitted if necessary."""
    if arguments.model:
        return arguments.model
    from subcat_torch.attributes import default_model

    dtd, weights = arguments.dtd, arguments.weights
    if path := default_model.find_default_model():
        if dtd:
            logger.info(
                f"The attribute model is already fitted; to fit it on {dtd}, delete {path}."
            )
        return path
    if dtd and not dtd.is_dir():
        raise InputError(f"--dtd: there is no directory {dtd}.")
    path = default_model.get_default_model_path()
    logger.info(f"Fitting the attribute model. This happens once; it is cached as {path}.")
    if not dtd:
        logger.info("It downloads DTD (600 MB) if necessary; --dtd FOLDER gives an unpacked copy.")
    if not weights:
        logger.info("It downloads DINOv2-S (88 MB) if necessary; --weights FILE gives a copy.")
    return default_model.fit_default_model(runtime, dtd, weights)


def _write_demo_images(directory: Path) -> None:
    from subcat_torch.data.synthetic import PATTERNS, write_textures

    if directory.exists():
        raise InputError(f"{directory} exists; expected the name of a new directory.")
    with write_atomically(directory) as temp_directory:
        write_textures(temp_directory, DEMO_IMAGES_PER_CLASS)
    print(f"{len(PATTERNS)} classes of {DEMO_IMAGES_PER_CLASS} images are in {directory}")


def build_parser() -> ArgumentParser:
    """Return the parser of all commands."""
    parser = ArgumentParser("subcat", description="Texture recognition by subcategory fusion.")
    parser.add_argument("--version", action="version", version=f"subcat-torch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, summary in (
        ("fit", _add_fit_arguments, "score and fit a model on your images, and write a report"),
        ("predict", _add_predict_arguments, "classify images, as CSV on standard output"),
        ("describe", _add_describe_arguments, "describe images or classes in words"),
        ("search", _add_search_arguments, "rank images by words, or by similarity to an image"),
        ("plan", _add_plan_arguments, "choose which words to ask annotators about"),
        ("demo", _add_demo_arguments, "write generated textures to try the other commands on"),
        ("reproduce", _add_reproduce_arguments, "compare with a paper's published table"),
        ("cache", _add_cache_arguments, "show the cache's contents, or clear it"),
        ("train", None, "run a benchmark's protocol; takes Hydra overrides"),
        ("eval", None, "test a saved model on a dataset; takes Hydra overrides"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        if add_arguments:
            add_arguments(command)
    return parser


def _add_fit_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "images",
        metavar="IMAGES",
        type=_parse_path,
        help="a directory per class, train/ and test/ with those, or a CSV of path,label[,group]",
    )
    add(
        "-o", "--output", metavar="MODEL", type=_parse_path, required=True, help="the file to write"
    )
    add("--preset", choices=PRESETS, default="default", help="classic needs no download")
    add(
        "--report", metavar="FILE", type=_parse_path, help="by default, MODEL with the suffix .html"
    )
    add("--skip-unreadable", action="store_true", help="continue without the unreadable files")
    add("--with-backbone", action="store_true", help="store the network too, for offline use")
    add("--fresh", action="store_true", help="fit new codebooks even if few images have changed")
    add("--encoding", help="of the CSV, if it is not UTF-8")
    add("--backbone", metavar="NAME", help="another network, such as resnet50 or any timm name")
    add("--seed", type=int, default=0)
    add(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="any other model setting of train.py, such as backbone.size=448",
    )
    _add_model_arguments(command)


def _add_predict_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", type=_parse_path)
    _add_paths_argument(command)
    add(
        "--top", metavar="K", type=_parse_count, default=1, help="print the K most probable classes"
    )
    add(
        "--unknown",
        metavar="RATE",
        type=_parse_rate,
        help='predict "unknown" for novel images and this fraction of the others, such as 0.05',
    )
    add("--format", choices=("csv", "jsonl"), default="csv")
    add(
        "--tile",
        metavar="PIXELS",
        type=partial(_parse_count, minimum=MIN_TILE_SIDE),
        help="classify each square of this side, and draw the result over the image",
    )
    add(
        "--overlays",
        metavar="FOLDER",
        type=_parse_path,
        default=Path("subcat-overlays"),
        help="the output directory of --tile (default: %(default)s)",
    )
    _add_model_arguments(command)


def _add_paths_argument(command: ArgumentParser) -> None:
    description = "images, or directories to search"
    command.add_argument("paths", metavar="PATH", type=_parse_path, nargs="+", help=description)


def _add_describe_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    _add_paths_argument(command)
    add("--top", metavar="K", type=_parse_count, default=3, help="words (default: %(default)s)")
    add(
        "--by-class",
        action="store_true",
        help="each class's most frequent words; PATH has a directory per class, or is a CSV",
    )
    _add_attribute_arguments(command)


def _add_search_arguments(command: ArgumentParser) -> None:
    add, query = command.add_argument, command.add_mutually_exclusive_group(required=True)
    add("directory", metavar="FOLDER", type=_parse_path, help="the images to search")
    query.add_argument(
        "--like", metavar="IMAGE", type=_parse_path, help="find images similar to this one"
    )
    query.add_argument("--words", metavar="WORD,...", help="find images that have all of these")
    query.add_argument(
        "--map",
        action="store_true",
        help="print the retrieval mAP; FOLDER has a directory per class, or is a CSV",
    )
    add("--by", choices=("features", "words"), help="what similarity compares (default: features)")
    add("--top", metavar="K", type=_parse_count, default=20, help="images (default: %(default)s)")
    add("--html", metavar="FILE", type=_parse_path, help="also write a contact sheet")
    _add_attribute_arguments(command)


def _add_attribute_arguments(command: ArgumentParser) -> None:
    add, model_source = command.add_argument, command.add_mutually_exclusive_group()
    model_source.add_argument(
        "--model",
        type=_parse_path,
        help="its classes are the words; by default DTD's 47, downloaded and fitted once",
    )
    model_source.add_argument(
        "--dtd", metavar="FOLDER", type=_parse_path, help="an unpacked copy of DTD"
    )
    add("--format", choices=("csv", "jsonl"), default="csv")
    add("--encoding", help="of a CSV of labels, if it is not UTF-8")
    _add_model_arguments(command)


def _add_plan_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "labels",
        metavar="LABELS",
        type=_parse_path,
        help="the words that each image is known to have",
    )
    add(
        "images",
        metavar="IMAGES",
        type=_parse_path,
        nargs="?",
        help="the directory of those images",
    )
    add("--model", metavar="MODEL", type=_parse_path, help="a model whose classes are the words")
    add(
        "--budget",
        metavar="K",
        type=_parse_count,
        default=10,
        help="questions for each image (default: %(default)s)",
    )
    add(
        "--report",
        metavar="FILE",
        type=_parse_path,
        default=Path("subcat-plan.html"),
        help="the HTML file to write (default: %(default)s)",
    )
    _add_model_arguments(command)


def _add_demo_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("directory", metavar="FOLDER", type=_parse_path, help="a new directory for the images")


def _add_reproduce_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "table",
        metavar="TABLE",
        help="song-table2, song-figure5, song-figure6, cimpoi-table1, cimpoi-table2"
        " or cimpoi-table3",
    )
    add(
        "datasets",
        metavar="NAME[=FOLDER]",
        nargs="*",
        help="the datasets to run, and their directories; by default all, downloaded",
    )
    add(
        "--out",
        metavar="FOLDER",
        type=_parse_path,
        default=Path("runs/tables"),
        help="the output directory",
    )
    add("--only", metavar="NAME", action="append", default=[], help="run only this row or column")
    add(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="an override of train.py for every run, such as backbone=vgg16",
    )


def _add_cache_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "action",
        nargs="?",
        choices=("show", "trim", "clear"),
        default="show",
        help="trim evicts entries down to SUBCAT_CACHE_LIMIT",
    )
    add(
        "parts",
        metavar="PART",
        nargs="*",
        default=[],
        help="the parts to clear, or all; by default all but datasets and model",
    )


def _add_model_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--range",
        metavar="[BLACK,]WHITE",
        type=_parse_range,
        help="of images with more than 8 bits per sample, such as 4095 or --range=-1,1",
    )
    add("--weights", metavar="FILE", type=_parse_path, help="a local file of the network's weights")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _parse_path(text: str) -> Path:
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def _parse_count(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"expected an integer of at least {minimum}, got {text!r}")
    return int(text)


def _parse_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (rate := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return rate
    raise ArgumentTypeError(f"expected a rate between 0 and 1, such as 0.05 or 5%, got {text!r}")


def _parse_range(text: str) -> tuple[float, float]:
    black, _, white = text.replace(":", ",").rpartition(",")
    try:
        return float(black or 0), float(white)
    except ValueError:
        raise ArgumentTypeError(f"expected WHITE or BLACK,WHITE, got {text!r}") from None
