"""Which kernels and keys a case reaches, found by planning it, and the trial of each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trinorm.runtime.backend import BACKENDS, CannotServe, device_obstacle, requested_backend
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.operation import Case, Operation
from trinorm.runtime.plan.launch import Launch
from trinorm.runtime.plan.record import Call, Plan
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning.search import Trial
from trinorm.tuning.tunable import Tunable

_META = torch.device("meta")


@dataclass(frozen=True)
class Bucket:
    """A kernel's key, with a pass that uses it. The whole pass is timed, so what one kernel does to the next counts."""

    tunable: Tunable[Any, Any]
    key: Any
    random_pass: RandomPass = field(compare=False)
    backend: str = field(compare=False)

    def launches(self, config: Any, facts: DeviceFacts) -> list[Launch]:
        return self._plan(self.random_pass.call(_META), config, facts).launches

    def trial(self, facts: DeviceFacts) -> Trial[Any]:
        call = self.random_pass.call(facts.device)

        def prepare(config: Any) -> Callable[[], Sequence[Any]]:
            run = self._plan(call, config, facts).build()
            return lambda: run(list(call.given.values()))

        return Trial(prepare, lambda: self.random_pass.expected(call), self.random_pass.tolerance(call))

    def _plan(self, call: Call, config: Any, facts: DeviceFacts) -> Plan:
        return Plan(call, self.backend, facts, {(self.tunable, self.key): config})


def usual_passes(
    operations: Iterable[Operation], widths: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> list[RandomPass]:
    return both_passes([(operation, case) for operation in operations for case in operation.cases.usual(widths, dtype)])


def both_passes(cases: Sequence[tuple[Operation, Case]]) -> list[RandomPass]:
    forward = [RandomPass(operation, case, False) for operation, case in cases]
    return forward + [RandomPass(operation, case, True) for operation, case in cases if operation.trains]


def plans_of(random_pass: RandomPass, facts: DeviceFacts, backends: Sequence[str] = BACKENDS) -> Iterator[Plan]:
    """Its plan on each of these back ends that has kernels for it, best first. Nothing is compiled or allocated."""
    call = random_pass.call(_META)
    for backend in backends:
        if backend != "torch" and device_obstacle(backend, facts) is None:
            try:
                yield Plan(call, backend, facts)
            except CannotServe:
                continue


def buckets_of(passes: Iterable[RandomPass], facts: DeviceFacts, backend: str | None = None) -> list[Bucket]:
    """Each bucket once, with the first pass that reaches it on this back end, or on the one that would serve."""
    backend = backend or requested_backend()
    buckets: list[Bucket] = []
    for random_pass in passes:
        if plan := next(plans_of(random_pass, facts, BACKENDS if backend == "auto" else [backend]), None):
            buckets += [Bucket(tunable, key, random_pass, plan.backend) for tunable, key in plan.configs]
    return list(dict.fromkeys(buckets))


def on_every_backend(passes: Sequence[RandomPass], facts: DeviceFacts) -> list[Bucket]:
    """Also the buckets that serve this card only under TRINORM_BACKEND, or where a better back end fails."""
    return list(dict.fromkeys(bucket for backend in BACKENDS for bucket in buckets_of(passes, facts, backend)))
