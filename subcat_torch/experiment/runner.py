"""The runner of train.py and eval.py: resume, extract, fit and test each split, and report.

Lightning takes seconds to import, so it is imported only if a split remains or a log is missing.
"""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from subcat_torch import __version__
from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.config.model import ModelSettings
from subcat_torch.config.run import EvalSettings, RunSettings, TrainSettings
from subcat_torch.data.image import ImageRecord
from subcat_torch.experiment.background_writer import BackgroundWriter
from subcat_torch.experiment.distributed import (
    DistributedContext,
    build_rank_environment,
    select_device_type,
)
from subcat_torch.experiment.protocols import Protocol, Split, load_protocol, load_test_protocol
from subcat_torch.experiment.run_directory import (
    RunConfig,
    compute_file_checksum,
    is_run_finished,
    lock_run_directory,
)
from subcat_torch.experiment.run_outputs import RunOutputs
from subcat_torch.experiment.tables import format_results_table, summarize_splits
from subcat_torch.model.attribute_feature import Extractor
from subcat_torch.model.file import write_model_file
from subcat_torch.model.serialization import ModelExporter, load_model
from subcat_torch.pipeline.fit import FitDriver, check_image_count
from subcat_torch.pipeline.results import SplitResult
from subcat_torch.pipeline.training_set import Example, TrainingSet, prepare_examples
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.files import get_cache_root
from subcat_torch.utils.progress import Stopwatch, create_progress_bar
from subcat_torch.utils.runtime import Runtime

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import Logger

logger = logging.getLogger(__name__)


def run_training(
    settings: TrainSettings, model_settings: ModelSettings, config: RunConfig
) -> str | None:
    """Fit and test every split. Return the results table, or None on nodes 1 and up."""
    if settings.dataset.joint:
        model_settings.classifier.check_joint_labels()
    run_rank = partial(_run_training_rank, settings, model_settings, config)
    if settings.devices * settings.nodes == 1:
        return run_rank(DistributedContext(Runtime.from_device(settings.device, settings.fused)))
    device_type, environment = select_device_type(settings), build_rank_environment(settings)
    from subcat_torch.experiment.trainer import launch_ranks

    return launch_ranks(run_rank, settings, device_type, environment)


def _run_training_rank(
    settings: TrainSettings,
    model_settings: ModelSettings,
    config: RunConfig,
    context: DistributedContext,
) -> str | None:
    return TrainingRunner(settings, model_settings, config, context).run()


def run_evaluation(settings: EvalSettings, config: RunConfig) -> str | None:
    """Test a saved model, and return the results table."""
    context = DistributedContext(Runtime.from_device(settings.device, settings.fused))
    return EvaluationRunner(settings, config, context).run()


class Runner[Settings: RunSettings](ABC):
    """One rank of a run. Subclasses provide the splits and the model of each."""

    # Set by `load_inputs`.
    protocol: Protocol
    model_settings: ModelSettings
    report_examples: Sequence[Example]
    split_keys: dict[int, str]
    tested_model_path: Path | None = None

    def __init__(self, settings: Settings, config: RunConfig, context: DistributedContext):
        self.settings, self.config, self.context = settings, config, context
        self.store, self.stopwatch = VectorStore(context.runtime), Stopwatch()
        self.writer = BackgroundWriter()

    @abstractmethod
    def load_inputs(self) -> None:
        """Read the dataset and the weights, and set the attributes that describe the run."""

    @abstractmethod
    def prepare_extraction(self, indices: list[int]) -> tuple[list[Extractor], list[ImageRecord]]:
        """Return the fitted extractors and the images of the splits at `indices`."""

    @abstractmethod
    def run_split(self, index: int, trainer: "Trainer", outputs: RunOutputs) -> SplitResult:
        """Return the result of the split at `index`, whose vectors have been extracted."""

    def run(self) -> str | None:
        """Compute whatever the run directory lacks. Return the results table on rank 0."""
        settings, context = self.settings, self.context
        context.find_shared_directory(get_cache_root(), "SUBCAT_CACHE")
        # The default out contains the time, which differs between nodes.
        directory = context.find_shared_directory(settings.out, "out", accept_rank_zero_path=True)
        with ExitStack() as stack:
            stack.enter_context(self.store)
            with self.stopwatch.measure("total"):
                self.load_inputs()
                context.check_equal(
                    self.split_keys, "their settings, images, weights, device model or versions"
                )
                outputs = RunOutputs(
                    directory, self.protocol, self.split_keys, self.tested_model_path
                )
                resumed, log_directory = {}, None
                if context.is_rank_zero:
                    for note in self.protocol.notes:
                        logger.warning(note)
                    stack.enter_context(lock_run_directory(directory, self.config))
                    resumed = outputs.resume()
                    if outputs.needs_log(settings.logger.kind):
                        log_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                metrics_logger = self._create_logger(log_directory)
                # The Trainers log only if they see every split, which keeps the steps in order.
                logs_live = context.world_size == 1 and not resumed
                results = self._complete_results(
                    resumed, outputs, metrics_logger if logs_live else None
                )
                if not context.is_rank_zero:
                    return None
                needs_summary = len(resumed) < len(results) or not is_run_finished(directory)
                if needs_summary:
                    with self.stopwatch.measure("report"):
                        name, examples = settings.dataset.name, self.report_examples
                        outputs.write_report(results, name, examples, self.model_settings)
            if needs_summary:
                outputs.write_summary(results, name, context.runtime, self.stopwatch.seconds)
            if metrics_logger and log_directory:
                self._finish_log(metrics_logger, results, logs_live)
                outputs.write_log(settings.logger.kind, log_directory)
        metrics = {result.number: result.metrics for result in results}
        table = format_results_table(metrics, self.model_settings.classifier.kind)
        return f"{table}\nResults are in {settings.out}"

    def compute_split_key(
        self, split: Split, extractors: Iterable[Extractor], **extra: object
    ) -> str:
        """Return a digest of everything that determines the result of a prepared split.

        Args:
            split: The split.
            extractors: Those with weights from a file. The other inputs determine the codebooks.
            **extra: Other inputs, as JSON values.
        """
        images = [
            [(e.image.key, e.label, e.extra_labels, e.image.path in split.validation) for e in part]
            for part in (split.train, split.test)
        ]
        weights = list(map(self.store.get_key, extractors))
        inputs = __version__, self.config.values, split.number, images, weights, extra
        return compute_cache_key(self.context.runtime, *inputs)

    def _complete_results(
        self, resumed: dict[int, SplitResult], outputs: RunOutputs, metrics_logger: "Logger | None"
    ) -> list[SplitResult]:
        """Run the splits that rank 0 has not `resumed`. On rank 0, return all results in order."""
        splits, context = self.protocol.splits, self.context
        finished_numbers = context.all_gather(set(resumed))[0]
        pending = [i for i, split in enumerate(splits) if split.number not in finished_numbers]
        computed = self._run_splits(pending, outputs, metrics_logger) if pending else []
        # Each rank has its own image records, and another node may have other paths.
        gathered = context.all_gather([replace(result, examples=()) for result in computed])
        results = resumed | {result.number: result for part in gathered for result in part}
        return [replace(results[s.number], examples=s.test) for s in splits if s.number in results]

    def _run_splits(
        self, indices: list[int], outputs: RunOutputs, metrics_logger: "Logger | None"
    ) -> list[SplitResult]:
        context = self.context
        extractors, images = self.prepare_extraction(indices)
        with self.stopwatch.measure("imports"):
            from subcat_torch.experiment.module import run_extraction
            from subcat_torch.experiment.trainer import create_trainer, silence_lightning
        with self.stopwatch.measure("extract"):
            unique_images = list({image.key: image for image in images}.values())
            run_extraction(self.store, extractors, unique_images, context)
            self.protocol.scan.release_pixels()
        # Each rank takes entire splits, because a head is solved on all its vectors at once.
        shard, local_context = context.select_shard(indices), DistributedContext(context.runtime)
        is_hidden, results = not context.is_rank_zero, []
        bar = create_progress_bar("Classifiers", len(shard), "split", disable=is_hidden)
        with bar, self.writer:
            for index in shard:
                with silence_lightning():
                    trainer = create_trainer(local_context, logger=metrics_logger)
                    result = self.run_split(index, trainer, outputs)
                with self.stopwatch.measure("save"):
                    self.writer.submit(partial(outputs.write_result, result))  # after the model
                results.append(result)
                bar.update()
            with self.stopwatch.measure("save"):
                self.writer.wait()
        return results

    def _create_logger(self, directory: Path | None) -> "Logger | None":
        if directory is None:
            return None
        with self.stopwatch.measure("imports"):
            from subcat_torch.experiment.trainer import create_logger

        return create_logger(self.settings.logger.kind, directory)

    def _finish_log(
        self, metrics_logger: "Logger", results: Sequence[SplitResult], has_splits: bool
    ) -> None:
        from subcat_torch.experiment.trainer import close_logger

        if not has_splits:
            for result in results:
                metrics_logger.log_metrics(result.metrics, step=result.number)
        summary = summarize_splits([result.metrics for result in results])
        means = {f"mean_{name}": metric["mean"] for name, metric in summary.items()}
        close_logger(metrics_logger, self.config.values, means)


class TrainingRunner(Runner[TrainSettings]):
    """Fits a model on each split of a protocol."""

    def __init__(
        self,
        settings: TrainSettings,
        model_settings: ModelSettings,
        config: RunConfig,
        context: DistributedContext,
    ):
        super().__init__(settings, config, context)
        self.model_settings, self.exporter = model_settings, ModelExporter()

    def load_inputs(self) -> None:
        """Divide the dataset, fit each split's value ranges, and load the backbones."""
        settings, splits, training_sets = self.model_settings, [], []
        with self.stopwatch.measure("dataset"):
            check_count = partial(check_image_count, settings, self.context.runtime)
            protocol = load_protocol(
                self.settings.dataset,
                self.settings.splits,
                settings,
                check_count,
                self.context.runtime.device,
            )
            for split in protocol.splits:
                training = TrainingSet.from_examples(split.train, protocol.scan, settings)
                training_sets.append(replace(training, validation=split.validation))
                test = prepare_examples(split.test, protocol.scan, settings, training.ranges)
                splits.append(replace(split, train=training.examples, test=test))
        with self.stopwatch.measure("codebooks_and_backbones"):
            self.driver = FitDriver(settings, training_sets, self.store)
        self.protocol, self.model_settings = protocol._replace(splits=splits), self.driver.settings
        self.report_examples = [example for s in splits for example in (*s.train, *s.test)]
        backbones = self.driver.shared_extractors.values()
        self.split_keys = {
            split.number: self.compute_split_key(split, backbones, groups=training.groups.tolist())
            for split, training in zip(splits, training_sets, strict=True)
        }

    def prepare_extraction(self, indices: list[int]) -> tuple[list[Extractor], list[ImageRecord]]:
        """Fit the codebooks. Each rank fits those of its splits, and loads the others."""
        with self.stopwatch.measure("codebooks_and_backbones"):
            if self.context.world_size > 1 and (shard := self.context.select_shard(indices)):
                self.driver.fit_codebooks(shard)
            self.context.wait_for_all_ranks()
            self.driver.fit_codebooks(indices)
        images = [image for i in indices for image in self.driver.training_sets[i].list_images()]
        images += [example.image for i in indices for example in self.protocol.splits[i].test]
        return self.driver.list_extractors(indices), images

    def run_split(self, index: int, trainer: "Trainer", outputs: RunOutputs) -> SplitResult:
        """Fit, save and test the split's model."""
        from subcat_torch.experiment.datamodule import SplitDataModule
        from subcat_torch.experiment.module import SplitModule

        split, dataset = self.protocol.splits[index], self.settings.dataset
        module = SplitModule.from_driver(split, self.settings.ablations, self.driver, index)
        data = SplitDataModule(
            self.store,
            self.driver.get_extractors(index),
            self.driver.training_sets[index].list_images(),
            [example.image for example in split.test],
        )
        with self.stopwatch.measure("fit"):
            trainer.fit(module, data)
        with self.stopwatch.measure("save"):
            module.model.origin = {
                "name": dataset.base_name,
                "split": split.number,
                "split_count": dataset.split_count,
            }
            path = outputs.get_model_path(split.number)
            contents = self.exporter.export_model(module.model)
            self.writer.submit(partial(write_model_file, path, *contents))
        with self.stopwatch.measure("test"):
            trainer.test(module, data, verbose=False)
        del module.model  # the Trainer's reference cycles would retain it during the next fit
        return module.result


class EvaluationRunner(Runner[EvalSettings]):
    """Tests a saved model on one split."""

    def load_inputs(self) -> None:
        """Load the model, and select its test images."""
        settings = self.settings
        self.tested_model_path = settings.model.expanduser()
        with self.stopwatch.measure("load"):
            self.model = load_model(
                settings.model, self.context.runtime, settings.backbone.weights, settings.range
            )
        with self.stopwatch.measure("dataset"):
            self.protocol, train = load_test_protocol(settings.dataset, self.model, self.store)
        (split,), self.model_settings = self.protocol.splits, self.model.settings
        self.report_examples = [*train, *split.test]
        checksum = compute_file_checksum(self.tested_model_path)
        key = self.compute_split_key(split, self.model.extractors.values(), model=checksum)
        self.split_keys = {split.number: key}

    def prepare_extraction(self, indices: list[int]) -> tuple[list[Extractor], list[ImageRecord]]:
        """Return the model's extractors and the test images."""
        images = [example.image for example in self.protocol.splits[0].test]
        return list(self.model.extractors.values()), images

    def run_split(self, index: int, trainer: "Trainer", outputs: RunOutputs) -> SplitResult:
        """Test the model."""
        from subcat_torch.experiment.datamodule import SplitDataModule
        from subcat_torch.experiment.module import SplitModule

        split = self.protocol.splits[index]
        module = SplitModule.from_model(split, self.settings.ablations, self.model)
        test_images = [example.image for example in split.test]
        data = SplitDataModule(self.store, self.model.extractors, [], test_images)
        with self.stopwatch.measure("test"):
            trainer.test(module, data, verbose=False)
        return module.result
