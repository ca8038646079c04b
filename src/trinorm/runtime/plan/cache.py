"""The one cache of finished plans and encoded launches. Keys hold shapes, strides, dtypes and options, never values."""

from collections.abc import Hashable, Iterable
from typing import Any

# About 60 MB. A server that sees a new shape in every batch must not grow, and plans are cheap to make again.
_MOST_KILOBYTES = 64_000

# Most addresses are, which spares two calls for each tensor.
_PAST_ANY_OFFSET = 1 << 44

_entries: dict[Hashable, Any] = {}
_kilobytes = 0

cached = _entries.get


def keep(key: Hashable, value: Any, kilobytes: int) -> None:
    global _kilobytes
    if _kilobytes + kilobytes > _MOST_KILOBYTES:
        forget_plans()
    _entries[key] = value
    _kilobytes += kilobytes


def forget_plans() -> None:
    """Make every later call plan again, as it must once the tuning tables have changed."""
    global _kilobytes
    _entries.clear()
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
