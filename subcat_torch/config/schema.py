"""The base of all settings: unknown keys are errors, and errors name their key."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from subcat_torch.errors import InputError

# Named by a feature's settings, and computed by the classifier.
KernelName = Literal["linear", "hellinger", "chi2", "exp_chi2", "rbf", "polynomial"]


class Schema(BaseModel):
    """Immutable settings that reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, raising InputError with every invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = "; ".join(_format_error(detail) for detail in error.errors())
            raise InputError(f"Invalid setting: {details}") from None


def _format_error(detail: Mapping[str, Any]) -> str:
    key = ".".join(map(str, detail["loc"]))
    reason = detail["msg"].removeprefix("Value error, ")
    if isinstance(detail["input"], Mapping):
        return f"{key}: {reason}" if key else reason
    return f"{key}={detail['input']!r}: {reason}"
