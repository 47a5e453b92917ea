"""A run's output files: each split's result, from which a rerun resumes, and the summary."""

import csv
import hashlib
import json
import logging
import platform
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from subcat_torch import __version__
from subcat_torch.config.model import ModelSettings
from subcat_torch.evaluation.metrics import compute_calibration_error
from subcat_torch.experiment.protocols import Protocol, Split
from subcat_torch.experiment.run_directory import (
    MARKER_FILENAME,
    METRICS_FILENAME,
    MODEL_FILENAME,
    PREDICTIONS_FILENAME,
    REPORT_FILENAME,
    SUMMARY_FILENAMES,
    compute_file_checksum,
    mark_run_finished,
    read_summary_key,
)
from subcat_torch.experiment.tables import summarize_splits
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.file import is_model_file
from subcat_torch.pipeline.results import FitSummary, SplitResult
from subcat_torch.pipeline.training_set import Example
from subcat_torch.report.html import write_report
from subcat_torch.report.results import ReportHeader
from subcat_torch.utils.files import write_atomically
from subcat_torch.utils.manifests import (
    back_up_file,
    delete_owned_files,
    list_owned_files,
    matches_manifest,
    remove_outdated_file,
    write_owned_directory,
    write_owned_file,
)
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.tensors import add_key_prefix, select_by_prefix
from subcat_torch.utils.text import escape_csv_formula, format_count

logger = logging.getLogger(__name__)

RESULT_FILENAME = "result.npz"
RESULT_SIGNATURE_KEYS = {"key", "model", "classes", "images", "penalty"}  # of its header
LOGGER_KINDS = ("csv", "tensorboard")
REPORTED_PACKAGES = ("torch", "torchvision", "timm", "kornia", "numba", "lightning")
READ_ERRORS = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile)


class RunOutputs:
    """The files of a run directory. Write them only inside `lock_run_directory`.

    Args:
        directory: The run directory.
        protocol: The run's splits.
        split_keys: By split number, a digest of everything that determines the split's result.
        tested_model_path: The model file, if the run fits no model.
    """

    def __init__(
        self,
        directory: Path,
        protocol: Protocol,
        split_keys: Mapping[int, str],
        tested_model_path: Path | None = None,
    ):
        self.directory, self._protocol = directory, protocol
        self._split_keys, self._tested_model_path = split_keys, tested_model_path
        # Renaming an image changes the summary files, but no split's result.
        paths = [[str(e.image.path) for e in (*s.train, *s.test)] for s in protocol.splits]
        text = json.dumps([list(split_keys.values()), paths, protocol.notes])
        self._summary_key = hashlib.sha256(text.encode()).hexdigest()

    def get_model_path(self, split_number: int) -> Path:
        """Return the path of the model that the split tests."""
        return self._tested_model_path or self.directory / f"split_{split_number}" / MODEL_FILENAME

    def resume(self) -> dict[int, SplitResult]:
        """Remove outdated files, and return the results that are still valid, by split number."""
        if read_summary_key(self.directory) not in (None, self._summary_key):
            for name in (*SUMMARY_FILENAMES, MARKER_FILENAME):
                remove_outdated_file(self.directory / name)
            for log_directory in map(self._get_log_directory, LOGGER_KINDS):
                delete_owned_files(log_directory, list_owned_files(log_directory))
        # The same command has fewer splits than before if the dataset has shrunk.
        for path in self.directory.glob("split_*"):
            match = re.fullmatch("split_([1-9][0-9]*)", path.name)
            if match and int(match[1]) not in self._split_keys and not path.is_symlink():
                _delete_split(path)
        results = {}
        for split in self._protocol.splits:
            if result := self._read_result(split):
                results[split.number] = result
            elif not self._tested_model_path:
                model_path = self.get_model_path(split.number)
                if not (model_path.is_file() and is_model_file(model_path)):
                    back_up_file(model_path)
        if results:
            total = format_count(len(self._split_keys), "split")
            logger.info("%s already has %d of %s.", self.directory, len(results), total)
        return results

    def write_result(self, result: SplitResult) -> None:
        """Write a split's result.npz, after its model has been saved."""
        fit, path = result.fit, self._get_result_path(result.number)
        header = self._get_identity(result.number) | {
            "classes": fit.classes,
            "images": fit.images,
            "penalty": fit.penalty,
            "fusion_weight": fit.fusion_weight,
        }
        arrays: dict[str, Any] = {"header": json.dumps(header).encode()}
        arrays |= add_key_prefix("prediction", result.prediction._asdict())
        arrays |= add_key_prefix("ablations", result.ablations)
        if fit.subcategories is not None:
            arrays["subcategories"] = fit.subcategories
        if fit.held_out:
            arrays["held_out_indices"] = fit.held_out[0]
            arrays |= add_key_prefix("held_out", fit.held_out[1]._asdict())
        if _read_result_file(path) is None:
            back_up_file(path)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def write_report(
        self,
        results: Sequence[SplitResult],
        dataset_name: str,
        examples: Sequence[Example],
        settings: ModelSettings,
    ) -> None:
        """Write report.html. `examples` has the available training and test images."""
        metrics, first = summarize_splits([result.metrics for result in results]), results[0]
        headline = f"Accuracy {metrics['accuracy']['mean']:.1f}%"
        if len(results) == 1:
            headline += f" on split {first.number}"
        else:
            headline += f" ± {metrics['accuracy']['std']:.1f} over {len(results)} splits"
        details = {
            "Protocol": self._protocol.description,
            "mAP": f"{metrics['map']['mean']:.1f}%",
            "SVM alone": f"{metrics['svm_accuracy']['mean']:.1f}%",
            "Subcategories": f"of split {first.number}",
        }
        header = ReportHeader(dataset_name, headline, details, self._protocol.notes)
        precisions = summarize_splits([result.precisions for result in results])
        means = {name: precision["mean"] for name, precision in precisions.items()}
        scan = self._protocol.scan
        with write_owned_file(self.directory / REPORT_FILENAME) as path:
            write_report(path, header, examples, scan, results, first.fit, settings, means)

    def write_summary(
        self,
        results: Sequence[SplitResult],
        dataset_name: str,
        runtime: Runtime,
        seconds: Mapping[str, float],
    ) -> None:
        """Write predictions.csv and metrics.json after the report, and mark the run finished."""
        self._write_predictions(results)
        confidences = [result.prediction.probabilities.max(1) for result in results]
        is_correct = [r.prediction.probabilities.argmax(1) == r.labels for r in results]
        metrics = summarize_splits([result.metrics for result in results]) | {
            "average_precision": summarize_splits([result.precisions for result in results]),
            "calibration_error": compute_calibration_error(
                np.concatenate(confidences), np.concatenate(is_correct)
            ),
            "C": [result.fit.penalty for result in results],
            "fusion_weight": [result.fit.fusion_weight for result in results],
            "seconds": {stage: round(duration, 2) for stage, duration in seconds.items()},
            "protocol": {
                "dataset": dataset_name,
                "root": str(self._protocol.root),
                "description": self._protocol.description,
                "splits": [result.number for result in results],
            },
            "versions": {"subcat-torch": __version__, "python": platform.python_version()}
            | {package: version(package) for package in REPORTED_PACKAGES},
            "device": runtime.describe(),
        }
        with write_owned_file(self.directory / METRICS_FILENAME) as temporary_path:
            temporary_path.write_text(json.dumps(metrics, indent=2) + "\n")
        mark_run_finished(self.directory, self._summary_key)

    def needs_log(self, kind: str) -> bool:
        """Return whether logger `kind` writes files, and they are missing or modified."""
        return kind in LOGGER_KINDS and not matches_manifest(self._get_log_directory(kind))

    def write_log(self, kind: str, source_directory: Path) -> None:
        """Copy a closed logger's files into lightning_logs/, preserving the user's files."""

        def copy_files(target_directory: Path) -> None:
            for path in source_directory.iterdir():
                shutil.copy(path, target_directory)

        write_owned_directory(self._get_log_directory(kind), copy_files)

    def _get_log_directory(self, kind: str) -> Path:
        return self.directory / "lightning_logs" / kind

    def _get_result_path(self, split_number: int) -> Path:
        return self.directory / f"split_{split_number}" / RESULT_FILENAME

    def _get_identity(self, split_number: int) -> dict[str, Any]:
        checksum = compute_file_checksum(self.get_model_path(split_number))
        return {"key": self._split_keys[split_number], "model": checksum}

    def _read_result(self, split: Split) -> SplitResult | None:
        """Return None unless the file is intact, and has the split's key and model checksum."""
        header, arrays = _read_result_file(self._get_result_path(split.number)) or ({}, {})
        if not header.items() >= self._get_identity(split.number).items():
            return None
        with suppress(*READ_ERRORS):
            held_out = None
            if "held_out_indices" in arrays:
                held_out_prediction = Prediction(**select_by_prefix("held_out", arrays))
                held_out = arrays["held_out_indices"], held_out_prediction
            fit = FitSummary(
                header["classes"],
                [(digest, label) for digest, label in header["images"]],
                arrays.get("subcategories"),
                held_out,
                header["penalty"],
                header["fusion_weight"],
            )
            prediction = Prediction(**select_by_prefix("prediction", arrays))
            ablations = select_by_prefix("ablations", arrays)
            return SplitResult(split.number, split.test, prediction, fit, ablations)
        return None

    def _write_predictions(self, results: Sequence[SplitResult]) -> None:
        with (
            write_owned_file(self.directory / PREDICTIONS_FILENAME) as path,
            path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["split", "path", "label", "predicted", "probability"])
            for result in results:
                confidences = result.prediction.probabilities.max(1)
                rows = zip(result.examples, result.predicted, confidences, strict=True)
                for example, predicted, probability in rows:
                    texts = map(escape_csv_formula, (example.image.path, example.label, predicted))
                    writer.writerow([result.number, *texts, f"{probability:.6f}"])


def _read_result_file(path: Path) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return the header and the arrays, or None unless `path` is an intact result file."""
    # The zip format verifies each member's CRC, and `np.load` does not unpickle.
    with suppress(*READ_ERRORS), path.open("rb") as file:
        arrays = dict(np.load(file))
        header = dict(json.loads(arrays["header"].item()))
        if header.keys() >= RESULT_SIGNATURE_KEYS:
            return header, arrays
    return None


def _delete_split(directory: Path) -> None:
    """Delete an intact result file, and the model if it is the one that the result records."""
    result_path, model_path = directory / RESULT_FILENAME, directory / MODEL_FILENAME
    if not result_path.is_symlink() and (contents := _read_result_file(result_path)):
        checksum = compute_file_checksum(model_path)
        if not model_path.is_symlink() and contents[0]["model"] == checksum:
            model_path.unlink(missing_ok=True)
        result_path.unlink()
