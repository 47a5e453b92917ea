"""`subcat fit`: score a model on held-out images, fit it on all images, and write a report."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from subcat_torch.cli.output import check_output_path
from subcat_torch.config.compose import compose_settings, resolve_config
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.dataset import LabeledDataset, is_image, normalize_label
from subcat_torch.data.layouts import read_labeled_images
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.evaluation.metrics import format_holdout_score
from subcat_torch.features.networks import check_storable
from subcat_torch.model.file import is_model_file
from subcat_torch.model.serialization import save_model
from subcat_torch.pipeline.cross_validate import CrossValidation
from subcat_torch.pipeline.fit import check_image_count
from subcat_torch.pipeline.results import FitSummary, SplitResult
from subcat_torch.pipeline.training_set import TrainingSet, list_examples, scan_for_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.report.html import is_report, write_report
from subcat_torch.report.results import ReportHeader
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_count, format_list


def run(arguments: Namespace) -> None:
    """Run `subcat fit`."""
    settings, model_path = _compose_model_settings(arguments), arguments.output
    report_path = _check_output_paths(model_path, arguments.report)
    runtime = Runtime.from_device(arguments.device)
    dataset = read_labeled_images(arguments.images, arguments.encoding)
    check_image_count(settings, runtime, len(dataset.paths))
    scan = scan_for_model(dataset.paths, settings, arguments.skip_unreadable, runtime.device)
    examples = list_examples(dataset, scan)
    classes = {example.label for example in examples.values()}
    if len(classes) < 2:
        raise InputError(f"Expected at least 2 classes with a readable image, got {len(classes)}.")
    training = TrainingSet.from_examples(list(examples.values()), scan, settings)
    test_mask = np.isin(list(examples), dataset.predefined_splits.get(1, ([], []))[1])

    with VectorStore(runtime) as store:
        validation = CrossValidation(training, test_mask, settings, store, not arguments.fresh)
        notes = [*_describe_dataset(dataset, training), *validation.holdout.notes]
        counts = f"{format_count(len(examples), 'image')} in {format_count(len(classes), 'class')}"
        print(f"{counts}: {format_list(classes)}.", *notes, sep="\n")
        if validation.fit_codebooks():
            print("Keeping the codebooks of a previous fit on similar images; --fresh refits them.")
        results = validation.run()
        headline, protocol = _describe_score(validation, results)
        print(f"{headline}, by {protocol}." if protocol else headline, flush=True)
        model, held_out = validation.fit_final_model()
        save_model(model, model_path, arguments.with_backbone)
    print(f"Model:  {model_path}")

    details = {"Scored by": protocol} if protocol else {}
    header = ReportHeader(arguments.images.resolve().name, headline, details, notes)
    summary = FitSummary.from_model(model, held_out)
    write_report(
        report_path, header, training.examples, scan, results, summary, validation.settings
    )
    print(f"Report: {report_path}")


def _compose_model_settings(arguments: Namespace) -> ModelSettings:
    overrides: dict[str, Any] = {"seed": arguments.seed, "range": arguments.range}
    if arguments.preset != "default":
        overrides["experiment"] = arguments.preset
    overrides |= dict(map(_parse_assignment, arguments.set))

    backbone = overrides.get("backbone", {})
    backbone = backbone if isinstance(backbone, dict) else {"name": str(backbone)}
    if "backbone.name" in overrides:  # a name also selects that network's size and pooling
        backbone["name"] = overrides.pop("backbone.name")
    backbone_flags = {"name": arguments.backbone, "weights": arguments.weights}
    backbone_flags = {key: value for key, value in backbone_flags.items() if value}
    overrides["backbone"] = backbone | backbone_flags

    settings = compose_settings(overrides)
    backbones = [b for feature in settings.active_features.values() for b in feature.backbones]
    if backbone_flags and not backbones:
        raise InputError("These settings use no network; remove --backbone and --weights.")
    if arguments.with_backbone:
        for backbone_settings in backbones:
            check_storable(backbone_settings)
    return settings


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, separator, text = assignment.partition("=")
    if not separator:
        raise InputError(f"--set expects KEY=VALUE, got {assignment!r}.")
    try:
        return key, resolve_config(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    except (OmegaConfBaseException, YAMLError) as error:
        raise InputError(f"--set {assignment}: {get_first_line(error)}") from None


def _check_output_paths(model_path: Path, report_path: Path | None) -> Path:
    """Return the report's path, which defaults to the model's with the suffix .html."""
    check_output_path(model_path, "model", is_model_file)
    if report_path is None:
        report_path = model_path.with_name(model_path.name.removesuffix(".safetensors") + ".html")
    if report_path.resolve() == model_path.resolve():
        raise InputError(f"The model and the report need two files, got {model_path} for both.")
    check_output_path(report_path, "report", is_report)
    return report_path


def _describe_score(
    validation: CrossValidation, results: Sequence[SplitResult]
) -> tuple[str, str | None]:
    """Return the accuracy sentence, and the protocol that measured it if there is a score."""
    groups = validation.tested_groups
    labels = np.array([example.label for result in results for example in result.examples])
    predicted = np.array([label for result in results for label in result.predicted])
    headline = format_holdout_score(labels, predicted, groups)
    if not results:
        return headline, None
    protocol = f"{validation.holdout.description}, on {format_count(len(groups), 'image')}"
    if (group_count := len(set(groups))) < len(groups):
        protocol += f" in {format_count(group_count, 'group')}"
    return headline, protocol


def _describe_dataset(dataset: LabeledDataset, training: TrainingSet) -> Iterator[str]:
    """Yield a note on each treatment of the files that the user may not expect."""
    scan, images, classes = training.scan, training.images, set(training.labels)
    if skipped := {path for index, path in enumerate(dataset.paths) if index not in scan.records}:
        yield f"Skipped {format_count(len(skipped), 'unreadable image')}: {format_list(skipped)}."
    if empty_classes := set(dataset.labels) - classes:
        yield f"Not learned, for lack of a readable image: {format_list(empty_classes)}."
    if note := dataset.describe_ignored_images():
        yield note
    if other_files := [path for path in dataset.ignored_paths if not is_image(path)]:
        suffixes = format_list({path.suffix.lower() or path.name for path in other_files})
        yield f"Ignored {format_count(len(other_files), 'file')} of other kinds: {suffixes}."
    if dataset.unused_columns and not any(dataset.groups):
        columns = format_list(dataset.unused_columns)
        yield f"Columns not used: {columns}. If one identifies the specimen, name it group."

    spellings = defaultdict(list)
    for label in classes:
        spellings[normalize_label(label)].append(f"'{label}'")
    for names in sorted(format_list(names) for names in spellings.values() if len(names) > 1):
        yield f"These similar names are separate classes: {names}."
    if copy_count := len(images) - len(set(scan.group_duplicates(images))):
        yield f"Copies or near-copies of another image: {copy_count}. They are held out together."

    range_counts = Counter(
        image.range
        for image in images
        if scan.metadata[image.digest].statistics.sample_type != "uint8"
    )
    for (black, white), count in sorted(range_counts.items()):
        images_text = format_count(count, "high-bit-depth image")
        yield f"Reading {images_text} with black {black:g} and white {white:g}."
