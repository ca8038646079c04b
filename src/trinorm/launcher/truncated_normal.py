"""Folding tools draw their initial weights with scipy, which takes half of a short job, and then load a checkpoint.

Skipping the draws would change the random state, and with it a seeded run's features. So these are scipy's draws, from
the same uniform numbers, by the direct formula. Scipy's own is slow because it also serves bounds far in the tails.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

# Between bounds that lie this near to zero, and on both sides of it, the formula is this near to scipy's.
_FARTHEST_BOUND, _ERROR = 3, 1e-13
_AT_ONCE = 1 << 21


class TruncatedNormal:
    """Stands for `scipy.stats.truncnorm`, to which it passes every call that it does not cover."""

    def __init__(self, scipys: Any) -> None:
        self._scipys = scipys
        self._std = functools.cache(scipys.std)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scipys, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._scipys(*args, **kwargs)

    def std(self, *args: Any, **kwargs: Any) -> Any:
        """Each layer asks for the same one."""
        return (self._std if _are_numbers(*args, *kwargs.values()) else self._scipys.std)(*args, **kwargs)

    def rvs(self, *args: Any, **kwargs: Any) -> Any:
        if args or not _is_covered(**kwargs):
            return self._scipys.rvs(*args, **kwargs)
        return _drawn(self._scipys, **kwargs)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def _is_covered(a: Any = None, b: Any = None, loc: Any = 0, scale: Any = 1, size: Any = None, **others: Any) -> bool:
    if others or type(size) is not int or not _are_numbers(a, b, loc, scale):
        return False
    return bool(-_FARTHEST_BOUND <= a < 0 < b <= _FARTHEST_BOUND and scale > 0 and size > 0)


def _drawn(scipys: Any, *, a: float, b: float, size: int, loc: float = 0, scale: float = 1) -> np.ndarray[Any, Any]:
    low, high = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (a, b))
    values, margin = np.empty(size), _ERROR * (scale + abs(loc))
    for start in range(0, size, _AT_ONCE):
        part = values[start : start + _AT_ONCE]
        shares = scipys.random_state.random(len(part))
        # Torch spreads the work over the cores. It writes into the array.
        shared = torch.from_numpy(part).copy_(torch.from_numpy(shares)).mul_(high - low).add_(low)
        torch.special.ndtri(shared, out=shared).mul_(scale).add_(loc)
        # The few that fp32 could round either way are left to scipy.
        if len(doubtful := np.flatnonzero(((shared - margin).float() != (shared + margin).float()).numpy())):
            part[doubtful] = scipys.ppf(shares[doubtful], a, b, loc, scale)
    return values
