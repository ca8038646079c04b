"""What a kernel tells the tuning store about itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trinorm.runtime.device import DeviceFacts

# Both are frozen dataclasses whose fields are int, bool or str. A key holds bucketed sizes, never raw ones.
Key = TypeVar("Key")
Config = TypeVar("Config")


@dataclass(frozen=True, eq=False)
class Tunable(Generic[Key, Config]):
    # Users' tables hold it, as in "norm.forward". Kernels that serve different keys of one stage may share a name.
    name: str
    key_type: type[Key]
    # Every configuration worth timing that fits the kernel and the card. Each one costs a compilation. The first is
    # the heuristic's choice. With none, the call goes to the next back end.
    candidates: Callable[[Key, DeviceFacts], Sequence[Config]]
