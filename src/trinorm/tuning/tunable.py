"""What an operation tells the tuning store about one of its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from trinorm.runtime.device import DeviceFacts

# Both are frozen dataclasses whose fields are int, bool or str. A key holds bucketed sizes, never raw ones.
Key = TypeVar("Key")
Config = TypeVar("Config")


@dataclass(frozen=True)
class Trial(Generic[Config]):
    """One bucket's work on scratch tensors. On the meta device it serves for compiling alone."""

    # Plans the work for a configuration. The function that it returns launches, and returns the results.
    prepare: Callable[[Config], Callable[[], Sequence[torch.Tensor]]]
    # The same results from plain torch operations, in fp32 or better.
    expected: Callable[[], Sequence[torch.Tensor]]
    # The largest relative L2 error of a right result.
    tolerance: float


@dataclass(frozen=True)
class Tunable(Generic[Key, Config]):
    name: str  # stored in users' tables, as in "norm.forward": the part before the dot is the operation
    backend: str
    key_type: type[Key]
    config_type: type[Config]
    heuristic: Callable[[Key, DeviceFacts], Config]
    # Every configuration worth timing that fits the kernel and the card. Each one costs a compilation.
    candidates: Callable[[Key, DeviceFacts], Sequence[Config]]
    trial: Callable[[Key, DeviceFacts], Trial[Config]]
    # The same key in every size bucket.
    buckets: Callable[[Key], Sequence[Key]]
    # The keys that `trinorm tune` covers for these widths and this dtype. With None, the usual ones.
    keys: Callable[[Sequence[int] | None, torch.dtype | None], Sequence[Key]]

    def config(self, key: Key, facts: DeviceFacts) -> Config:
        """The configuration to launch with. Call this when a plan is made, and keep the plan in a `PlanCache`."""
        # Imported here because the store imports this module, and so that `import trinorm` stays quick.
        from trinorm.tuning.store import look_up

        return look_up(self, key, facts)


def scratch(*shape: int, dtype: torch.dtype, device: torch.device, seed: int) -> torch.Tensor:
    """Normal random values for a trial, drawn without touching the global random state."""
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(seed))
