"""The device and kernel selection, which affect speed and rounding only."""

from dataclasses import dataclass

import torch

from subcat_torch.errors import InputError


@dataclass(frozen=True)
class Runtime:
    """A device, and whether fused kernels replace the portable torch code on it."""

    device: torch.device
    fused: bool = True

    @classmethod
    def from_device(cls, device: str | torch.device = "auto", fused: bool = True) -> "Runtime":
        """Resolve `device`, which is auto, cpu, cuda or cuda:N."""
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        kind, _, index = str(device).partition(":")
        if kind == "cpu":
            return cls(torch.device("cpu"), fused)
        if kind != "cuda" or not (index or "0").isdecimal():
            raise InputError(f"device={device}: expected auto, cpu, cuda or cuda:N.")
        if int(index or 0) >= torch.cuda.device_count():
            raise InputError(f"device={device}: torch sees {torch.cuda.device_count()} GPUs.")
        return cls(torch.device("cuda", int(index or torch.cuda.current_device())), fused)

    def describe(self) -> str:
        """Return the GPU's name, or "cpu"."""
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
