"""The settings of train.py and eval.py that are not part of the model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from subcat_torch.config.dataset import DatasetSettings, SampleRange
from subcat_torch.config.schema import Schema


class LauncherSettings(Schema):
    """A file of conf/launcher."""

    kind: Literal["plain", "gpus", "slurm"]


class LoggerSettings(Schema):
    """A file of conf/logger."""

    kind: Literal["none", "csv", "tensorboard"]


class RunSettings(Schema):
    """The settings common to both programs: conf/run.yaml and the dataset."""

    dataset: DatasetSettings
    device: str
    fused: bool
    ablations: bool
    out: Path
    launcher: LauncherSettings
    logger: LoggerSettings


class TrainSettings(RunSettings):
    """conf/train.yaml, without the keys of conf/model.yaml."""

    splits: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None
    devices: PositiveInt
    nodes: PositiveInt
    rank_timeout: PositiveFloat | None

    @field_validator("splits", mode="before")
    @classmethod
    def _wrap_single_split(cls, splits: Any) -> Any:
        return [splits] if isinstance(splits, int) else splits


class EvalBackboneSettings(Schema):
    """The new path of a weights file that has moved since the model was fitted."""

    weights: Path | None


class EvalSettings(RunSettings):
    """conf/eval.yaml."""

    model: Path
    backbone: EvalBackboneSettings
    range: SampleRange | None
