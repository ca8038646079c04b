"""What a switched module knows about itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from trinorm.runtime.tracing import needs_reference

# A call's device, autocast's dtype, the input's dtype, and then any other dtypes that the result's depends on.
Kind = tuple[Any, ...]


@dataclass(frozen=True)
class Recipe(ABC):
    """How trinorm computes what the modules of one class and configuration compute.

    A model may move and change its dtype after it is patched, and autocast differs between devices. So the first call
    of each kind tries the module's own forward on a stand-in, to learn its manner: above all, the dtype it returns.
    """

    manners: dict[Kind, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of this call, or None if it is one for the module's own forward."""

    @abstractmethod
    def observe(self, module: nn.Module, kind: Kind) -> Any:
        """The module's manner in such calls, or None if they are for its own forward."""

    def manner(self, module: nn.Module, kind: Kind) -> Any:
        if kind not in self.manners and _can_observe(kind[0]):
            # Checkpointing expects a recomputation to save the same tensors and dispatch the same operations.
            with _disable_current_modes(), torch.no_grad():
                self.manners[kind] = self.observe(module, kind)
        return self.manners.get(kind)

    def __getstate__(self) -> dict[str, Any]:
        # Another version of torch has other rules for autocast.
        return {**vars(self), "manners": {}}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _can_observe(device: torch.device) -> bool:
    if device.type not in ("cuda", "cpu") or needs_reference():
        return False
    # A probe copies from the host, which a CUDA graph cannot capture.
    return device.type == "cpu" or not torch.cuda.is_current_stream_capturing()
