"""The choice of back end for one kind of call. It is final before anything runs."""

import contextlib
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from trinorm.runtime.backend import (
    BACKENDS,
    NO_TRITON,
    TORCH_IS_REQUESTED,
    CannotServe,
    KernelUnavailable,
    PassingFailure,
    device_obstacle,
    requested_backend,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.cache import forget, keep
from trinorm.runtime.plan.failures import require_products
from trinorm.runtime.plan.record import Call, Plan
from trinorm.runtime.plan.replay import Runner
from trinorm.runtime.verify import self_check
from trinorm.runtime.verify.random_pass import RandomPass

# By operation, why no kernel served one of its calls in this process.
without_kernels: dict[str, str] = {}
_warnings: dict[tuple[str, str], str] = {}
_collectors: list[list["Route"]] = []


class Route(NamedTuple):
    run: Runner
    backend: str
    passed_over: dict[str, str]  # why each better back end does not serve
    launch_count: int
    is_provisional: bool
    why_no_kernel: str | None
    retry_at: float | None  # when a better back end, whose failure may pass, is due to be tried again

    def keep(self, key: Hashable, value: Any) -> None:
        """Cache what was made of this route, unless the next call must plan again."""
        if not self.is_provisional:
            kept = value if self.retry_at is None else _lapsing(value, key, self.retry_at)
            keep(key, kept, kilobytes=4 + 16 * self.launch_count)


def _lapsing(run: Runner, key: Hashable, retry_at: float) -> Runner:
    def run_and_lapse(held: list[Any]) -> list[Any]:
        if time.monotonic() >= retry_at:
            forget(key)
        return run(held)

    return run_and_lapse


@contextlib.contextmanager
def collecting_routes() -> Iterator[list[Route]]:
    """Collect the route of each call that is planned in here."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def route(call: Call, facts: DeviceFacts, similar: Callable[[], Sequence[RandomPass]] | None = None) -> Route:
    """On the best back end that can serve the call. Kernels tune and check themselves on the `similar` passes."""
    requested = requested_backend()
    is_empty = any(tensor is not None and tensor.numel() == 0 for tensor in call.given.values())
    passed_over: dict[str, str] = {}
    is_provisional, retry_at = False, None
    for backend in ["torch"] if is_empty else BACKENDS if requested == "auto" else [requested]:
        try:
            run, plan = (by_reference(call), None) if backend == "torch" else _by_kernels(call, backend, facts, similar)
            break
        except CannotServe as reason:
            if requested != "auto":
                raise RuntimeError(f"TRINORM_BACKEND={backend} cannot serve {call.name}: {reason}") from None
            passed_over[backend] = str(reason)
            is_provisional |= isinstance(reason, self_check.NotYetChecked)
        # A release of Triton that lacks a name shows in one of the last two.
        except (KernelUnavailable, ImportError, AttributeError) as error:
            if requested != "auto":
                raise
            passed_over[backend] = cause = f"{type(error).__name__}: {error}"
            # Checkpointing needs a training pass to save the same tensors when it is made again.
            if isinstance(error, PassingFailure) and not call.is_training:
                retry_at = error.retry_at
                is_provisional |= retry_at <= time.monotonic()
            if cause not in _warnings.values() and _warnings.setdefault((call.name, backend), cause) is cause:
                message = f"trinorm's {backend} back end failed for {call.name}, so the next one serves. {cause}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
    why_no_kernel = None if plan else "a tensor is empty" if is_empty else passed_over.get("triton", TORCH_IS_REQUESTED)
    if why_no_kernel and not is_empty:
        without_kernels.setdefault(call.name, why_no_kernel)
    is_provisional |= plan is not None and plan.is_provisional
    chosen = Route(
        run, backend, passed_over, len(plan.launches) if plan else 0, is_provisional, why_no_kernel, retry_at
    )
    for routes in _collectors:
        routes.append(chosen)
    return chosen


def _by_kernels(call: Call, backend: str, facts: DeviceFacts, similar: Any) -> tuple[Runner, Plan]:
    if obstacle := device_obstacle(backend, facts):
        raise KernelUnavailable(obstacle) if obstacle == NO_TRITON else CannotServe(obstacle)
    if hasattr(call.options, "arithmetic"):
        require_products(facts)
    plan = Plan(call, backend, facts, similar=similar)
    if backend == "hopper" and similar and self_check.is_needed():
        self_check.verify(similar()[-1], plan)
    return plan.build(), plan


def by_reference(call: Call) -> Runner:
    # A cached runner must not keep the call's tensors alive.
    names, results, reference, options = list(call.given), call.results, call.reference, call.options

    def run(held: list[Any]) -> list[Any]:
        given = dict(zip(names, held, strict=True))
        values = reference(given, options)
        return [
            given[result].copy_(values[name]) if isinstance(result, str) else result and values.get(name)
            for name, result in results.items()
        ]

    return run
