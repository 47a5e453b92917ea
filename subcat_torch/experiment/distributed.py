"""A process's position in a distributed run, and the checks that precede the launch."""

import os
import socket
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from subcat_torch.config.run import TrainSettings
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.experiment.workers import compute_thread_limits
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_count

NODE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")


@dataclass(frozen=True)
class DistributedContext:
    """One rank of a run. The defaults describe a run in a single process."""

    runtime: Runtime
    rank: int = 0
    world_size: int = 1
    node_count: int = 1
    process_group: Any = None  # its timeout limits the wait for slower ranks
    cluster_environment: Any = None  # Lightning's

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process locks the run directory and writes the summary."""
        return self.rank == 0

    def select_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's items. Unlike a DistributedSampler, it repeats none as padding."""
        return items[self.rank :: self.world_size]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every rank, when all ranks have reached this call."""
        values = [value] * self.world_size
        if self.world_size > 1:
            try:
                torch.distributed.all_gather_object(values, value, self.process_group)
            except RuntimeError as error:
                raise InputError(
                    "Another rank has exited, or did not respond within rank_timeout:"
                    f" {get_first_line(error)}"
                ) from None
        return values

    def wait_for_all_ranks(self) -> None:
        """Block until all ranks have reached this call."""
        self.all_gather(None)

    def check_equal(self, value: object, description: str) -> None:
        """Raise InputError on all ranks unless they have the same `value`."""
        values = self.all_gather(value)
        if ranks := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise InputError(f"Ranks 0 and {ranks[0]} differ in {description}.")

    def find_shared_directory(
        self, directory: Path, setting: str, accept_rank_zero_path: bool = False
    ) -> Path:
        """Return this rank's path of the directory that is `directory` on rank 0.

        Args:
            directory: The path according to this rank's settings.
            setting: The name of that setting, for the error message.
            accept_rank_zero_path: Also try the path that rank 0 uses.

        Raises:
            InputError: Some rank does not see a file that rank 0 wrote there.
        """
        if self.world_size == 1:
            return directory
        probe_path = directory.absolute() / f".{uuid.uuid4().hex}.shared"
        if self.is_rank_zero:
            directory.mkdir(parents=True, exist_ok=True)
            probe_path.touch()
        try:
            reference = self.all_gather(probe_path)[0]
            candidates = [directory, reference.parent] if accept_rank_zero_path else [directory]
            matches = [path for path in candidates if (path / reference.name).exists()]
            is_visible = self.all_gather(bool(matches))
        finally:
            probe_path.unlink(missing_ok=True)
        if not all(is_visible):
            raise InputError(
                f"Rank {is_visible.index(False)} does not see the files in {reference.parent}."
                f" Put {setting} on a file system that all nodes share."
            )
        return matches[0]


def select_device_type(settings: TrainSettings) -> str:
    """Return "cpu" or "cuda", without a CUDA context, which would use rank 0's GPU memory."""
    if settings.device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"device={settings.device}: with several processes, expected auto, cpu or cuda."
            " Select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if settings.devices > (gpu_count := torch.cuda.device_count()):
        raise InputError(
            f"devices={settings.devices}: torch sees {format_count(gpu_count, 'GPU')}."
        )
    return "cuda"


def is_launched_by_srun(settings: TrainSettings) -> bool:
    """Return whether srun has started one task for each rank."""
    return os.environ.get("SLURM_STEP_NUM_TASKS") == str(settings.devices * settings.nodes)


def build_rank_environment(settings: TrainSettings) -> dict[str, str]:
    """Validate the cluster's environment variables, and return those that the ranks also need."""
    if is_launched_by_srun(settings) or "LOCAL_RANK" in os.environ:  # the latter: torchrun
        process_count = os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS"))
        if process_count != str(settings.devices * settings.nodes):
            raise InputError(
                f"devices={settings.devices} nodes={settings.nodes} requires"
                f" {settings.devices * settings.nodes} processes, but {process_count} were started."
            )
        return {}
    environment = compute_thread_limits(settings.devices)
    if settings.nodes == 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}
        # By default Gloo resolves the host name, which can fail in a container.
        if "GLOO_SOCKET_IFNAME" not in os.environ and "lo" in dict(socket.if_nameindex()).values():
            environment["GLOO_SOCKET_IFNAME"] = "lo"
    elif missing := [name for name in NODE_VARIABLES if not os.environ.get(name)]:
        raise InputError(f"nodes={settings.nodes} needs {', '.join(missing)} in the environment.")
    elif (node_rank := os.environ["NODE_RANK"]) not in map(str, range(settings.nodes)):
        raise InputError(f"NODE_RANK={node_rank}: expected 0 to {settings.nodes - 1}.")
    return environment
