"""Lightning's infrastructure: launching the ranks, Trainers and loggers."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch.distributed import DistError
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from subcat_torch.config.run import TrainSettings
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.experiment.distributed import DistributedContext, is_launched_by_srun
from subcat_torch.utils.progress import configure_logging
from subcat_torch.utils.runtime import Runtime

DEFAULT_JOIN_TIMEOUT = timedelta(minutes=10)
DEFAULT_STAGE_TIMEOUT = timedelta(days=20)  # 32 bits of milliseconds overflow at 24 days
# Vectors pass through the cache, so the ranks exchange no GPU tensors and do not need NCCL.
BACKEND = "gloo"
MAX_ERROR_LENGTH = 4000  # characters; it must fit in a pipe that is read only later

type RankFunction = Callable[[DistributedContext], str | None]


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Suppress Lightning's banners and its advice on gradient descent."""
    loggers = map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))
    previous_levels = {logger: logger.level for logger in loggers}
    try:
        for logger in previous_levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)


class _SilentLaunchStrategy(FabricDDPStrategy):
    def setup_environment(self) -> None:
        with silence_lightning():  # a spawned process starts with the default log levels
            super().setup_environment()


def launch_ranks(
    function: RankFunction,
    settings: TrainSettings,
    device_type: str,
    environment: Mapping[str, str],
) -> str | None:
    """Run `function` on every rank of this node, and return the result of local rank 0.

    The process group exists before any Trainer does, because the ranks must first agree on the
    splits that remain. Under torchrun and srun, this process is itself one rank.

    Args:
        function: A picklable function.
        settings: Provides `devices`, `nodes`, `rank_timeout` and `fused`.
        device_type: From `select_device_type`.
        environment: From `build_rank_environment`.
    """
    by_srun = is_launched_by_srun(settings)
    cluster = SLURMEnvironment(auto_requeue=False) if by_srun else LightningEnvironment()
    # Lightning's default method, popen, would rerun the command line, which may be a sweep's.
    uses_spawn = settings.devices > 1 and not cluster.creates_processes_externally
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue() if uses_spawn else None
    with _override_environment(environment), silence_lightning():
        strategy = _SilentLaunchStrategy(
            cluster_environment=cluster,
            process_group_backend=BACKEND,
            timeout=_get_timeout(settings, DEFAULT_JOIN_TIMEOUT),
            start_method="spawn" if uses_spawn else "popen",
        )
        try:
            fabric = Fabric(
                accelerator="cpu",
                strategy=strategy,
                devices=settings.devices,
                num_nodes=settings.nodes,
            )
            return fabric.launch(partial(_run_rank, function, settings, device_type, errors))
        except (ProcessExitedException, ProcessRaisedException) as error:
            # When one rank is killed, the others report only the lost connection.
            if isinstance(error, ProcessRaisedException) and errors and not errors.empty():
                raise InputError(errors.get()) from None
            raise InputError(f"The run stopped: {str(error).strip()}") from None
        except DistError as error:
            raise InputError(f"The ranks could not connect: {get_first_line(error)}") from None


def _run_rank(
    function: RankFunction,
    settings: TrainSettings,
    device_type: str,
    errors: SimpleQueue | None,
    fabric: Fabric,
) -> str | None:
    configure_logging()
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", fabric.local_rank)
        torch.cuda.set_device(device)
    context = DistributedContext(
        Runtime(device, settings.fused),
        fabric.global_rank,
        fabric.world_size,
        settings.nodes,
        torch.distributed.new_group(timeout=_get_timeout(settings, DEFAULT_STAGE_TIMEOUT)),
        getattr(fabric.strategy, "cluster_environment", None),
    )
    try:
        return function(context)
    except (InputError, OSError) as error:
        if errors:
            errors.put(f"{str(error)[:MAX_ERROR_LENGTH]} (on rank {context.rank})")
        raise
    finally:
        torch.distributed.destroy_process_group()


def _get_timeout(settings: TrainSettings, default: timedelta) -> timedelta:
    return timedelta(seconds=settings.rank_timeout) if settings.rank_timeout else default


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Also reverts Lightning's variables, such as MASTER_PORT, for a sweep's next job."""
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous_environment)


class _ResidentStrategy(SingleDeviceStrategy):
    """Never moves the module: its backbones serve all splits, and are already on the device."""

    def model_to_device(self) -> None:
        pass

    def teardown(self) -> None:
        pass


class _DefaultSignalHandling(Callback):
    """Lightning exits with 0 or continues after SIGTERM, and exits with 1 after SIGINT."""

    def __init__(self) -> None:
        self._handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_handler(signal.SIGTERM)
        if trainer.received_sigterm:
            signal.raise_signal(signal.SIGTERM)

    on_test_start = on_predict_start = on_train_start

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if isinstance(exception, KeyboardInterrupt):
            self._restore_handler(signal.SIGINT)
            raise exception

    def _restore_handler(self, number: signal.Signals) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and self._handlers[number] is not None:
            signal.signal(number, self._handlers[number])


def create_trainer(
    context: DistributedContext, callbacks: Sequence[Callback] = (), logger: Logger | None = None
) -> Trainer:
    """Return a one-epoch Trainer. With several ranks in `context`, it uses DDP."""
    device = context.runtime.device
    strategy: Strategy
    if context.world_size > 1:
        strategy = DDPStrategy(process_group_backend=BACKEND)
        devices: Any = context.world_size // context.node_count
    else:
        strategy = _ResidentStrategy(_get_indexed_device(device))
        devices = [strategy.root_device.index] if device.type == "cuda" else 1
    return Trainer(
        accelerator=device.type,
        strategy=strategy,
        devices=devices,
        num_nodes=context.node_count,
        # Without a plugin, Lightning would treat each task of an enclosing Slurm job as a rank.
        plugins=[context.cluster_environment or LightningEnvironment()],
        callbacks=[_DefaultSignalHandling(), *callbacks],
        logger=logger or False,
        max_epochs=1,
        use_distributed_sampler=False,
        inference_mode=False,
        enable_autolog_hparams=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


def _get_indexed_device(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class _RunTensorBoardLogger(TensorBoardLogger):
    """Stays open across Trainers. Reopened within a second, it would overwrite its event file."""

    def finalize(self, status: str) -> None:
        if status == "closed":
            super().finalize("success")


def create_logger(kind: str, directory: Path) -> Logger:
    """Return the logger `kind`, csv or tensorboard, which writes directly into `directory`."""
    logger_class = CSVLogger if kind == "csv" else _RunTensorBoardLogger
    return logger_class(directory, name="", version="")


def close_logger(logger: Logger, settings: Mapping[str, Any], means: Mapping[str, float]) -> None:
    """Log the run's `settings`, and its `means` as step 0, and close the files."""
    if isinstance(logger, TensorBoardLogger):
        logger.log_hyperparams(dict(settings), dict(means), step=0)
    else:
        logger.log_hyperparams(dict(settings))
        logger.log_metrics(dict(means), step=0)
    logger.finalize("closed")
