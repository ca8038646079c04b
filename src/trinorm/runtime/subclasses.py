"""Recognizes a DTensor without importing torch's module for it, which loads slowly."""

import sys
from collections.abc import Iterable

from trinorm.runtime.tracing import PLAIN_TYPES


def has_dtensor(tensors: Iterable[object]) -> bool:
    for tensor in tensors:
        # Where the module was never imported, there can be none.
        if type(tensor) not in PLAIN_TYPES and "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor import DTensor

            if isinstance(tensor, DTensor):
                return True
    return False
