"""Caches from the description of a call to its finished plan."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Plan = TypeVar("Plan")

# A server that sees a new shape in every batch must not grow without end. Plans are cheap to make again.
_MOST_PLANS = 4096
_caches: list["PlanCache[Any]"] = []
_provisional_while: set[Callable[[], bool]] = set()


class PlanCache(dict[Hashable, Plan]):
    """A dictionary, so that a hit costs one `get`. Keys hold shapes, strides, dtypes and options, never values."""

    def __init__(self) -> None:
        super().__init__()
        _caches.append(self)

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        if any(condition() for condition in tuple(_provisional_while)):
            return plan
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[key] = plan
        return plan


def forget_plans() -> None:
    """Make every later call plan again, as it must once the tuning tables have changed."""
    for cache in _caches:
        cache.clear()


def keep_no_plans_while(condition: Callable[[], bool]) -> None:
    """From now on, a plan made while `condition()` holds serves that call alone. The next call plans again."""
    _provisional_while.add(condition)
