"""What a recogniser is, and the recipe that it finds for a module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.patch.probe import Probe
from trinorm.runtime.internals import without_dispatch_modes
from trinorm.runtime.torch.tracing import needs_reference

# A call's device and autocast's dtype, and then whatever else the result's dtype may depend on.
Kind = tuple[Any, ...]

# Reasons to fall back that several recipes share.
NOT_PLAIN = "an input or a weight is not a plain tensor"
CHANGED = "an attribute has changed since patch"
OTHER_SHAPES = "the shapes are not the operation's"
OTHER_RESULT = "it computes something else with these dtypes and flags"
NEEDS_GRADIENT = "an in-place call needs a gradient"


@dataclass(frozen=True)
class Recipe(ABC):
    """How trinorm computes what the modules of one class and configuration compute.

    A model may move and change its dtype after it is patched, and autocast differs between devices. So the first call
    of each kind tries the module's own forward on a stand-in, to learn its manner: above all, the dtype it returns.
    """

    options: ClassVar[tuple[str, ...]] = ()  # those of `patch` that it takes
    covers_children: ClassVar[bool] = True  # or else they are switched too

    manners: dict[Kind, Any] = field(default_factory=dict, kw_only=True, compare=False, repr=False)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def needs(self) -> tuple[str, ...]:
        """The children that must be switched themselves."""
        return ()

    @abstractmethod
    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of this call, or a string: why it is one for the module's own forward."""

    @abstractmethod
    def observe(self, module: nn.Module, kind: Kind) -> Any:
        """The module's manner in such calls, or a string: why they are for its own forward."""

    def fall_back(self, forward: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return forward(module, *args, **kwargs)

    def manner(self, module: nn.Module, kind: Kind) -> Any:
        if kind not in self.manners:
            device, autocast = kind[:2]
            if device.type not in ("cuda", "cpu") or needs_reference():
                return "it is under a transform, or on a device without kernels"
            # A probe copies from the host, which a CUDA graph cannot capture.
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return "its first call came inside a CUDA graph capture"
            # Checkpointing expects a recomputation to save the same tensors and dispatch the same operations.
            with (
                without_dispatch_modes(),
                torch.no_grad(),
                torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False),
            ):
                self.manners[kind] = self.observe(module, kind)
        return self.manners[kind]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Loading probes again, since the model's code and trinorm's may both have changed.
        return dict, ()


class Recogniser(NamedTuple):
    # A quick look at the module's structure, to decide whether it is worth a probe.
    is_shaped_like: Callable[[nn.Module], bool]
    # Whether a reader of the report expects the module in it. It is then tried too, and a failure gets a line.
    is_expected: Callable[[nn.Module], bool]
    # Raises `Unfit`, with the reason.
    recognise: Callable[[nn.Module, Probe], Recipe]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
