"""The one cache of plans, graphs and encoded launches. Keys hold shapes, dtypes, options or addresses, never values."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

# About 60 MB. A server that sees a new shape in every batch must not grow, and plans are cheap to make again.
_MOST_KILOBYTES = 64_000

# Most addresses are, which spares two calls for each tensor.
_PAST_ANY_OFFSET = 1 << 44

_entries: dict[Hashable, Any] = {}
# The oldest first. Noting each use instead would cost every call time.
_sizes: OrderedDict[Hashable, int] = OrderedDict()
_kilobytes = 0
_one_change = threading.RLock()

cached = _entries.get


def keep(key: Hashable, value: Any, kilobytes: int) -> None:
    global _kilobytes
    with _one_change:
        forget(key)
        while _sizes and _kilobytes + kilobytes > _MOST_KILOBYTES:
            forget(next(iter(_sizes)))
        _sizes[key], _entries[key] = kilobytes, value
        _kilobytes += kilobytes


def forget(key: Hashable) -> None:
    global _kilobytes
    with _one_change:
        _entries.pop(key, None)
        _kilobytes -= _sizes.pop(key, 0)


def forget_plans() -> None:
    """Make every later call plan again, as it must once the tuning tables have changed."""
    global _kilobytes
    with _one_change:
        _entries.clear()
        _sizes.clear()
        _kilobytes = 0


def describe(tensors: Iterable[Any]) -> list[Hashable]:
    """All that a plan may depend on. It ends with the alignment, which a tensor of lazy zeros does not have."""
    return [
        None
        if tensor is None
        else (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.is_neg(),
            ((address := tensor.data_ptr()) > _PAST_ANY_OFFSET or address != tensor.storage_offset() * tensor.itemsize)
            and 1 + address % 16,
        )
        for tensor in tensors
    ]
