"""Gluon changes between releases. On one that we have not run on a card, the Hopper kernels must first prove right."""

from collections.abc import Hashable

from trinorm.runtime.backend import CannotServe, KernelUnavailable, triton_version
from trinorm.runtime.internals import on_fresh_thread
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.torch.tracing import is_capturing
from trinorm.runtime.verify.random_pass import RandomPass, worst_error

TRUSTED_TRITON = ("3.6.",)

# Why each pass failed, or None. There is one for each set of widths, dtypes and options.
_failures: dict[Hashable, str | None] = {}


class NotYetChecked(CannotServe):
    """A check waits for its result, which graph capture forbids. The first call after the capture makes it."""


def is_needed() -> bool:
    return not str(triton_version()).startswith(TRUSTED_TRITON)


def verify(random_pass: RandomPass, waiting: Plan) -> None:
    """Raise unless the back end of the plan that waits for this check agrees with the reference."""
    identity = (random_pass.identity, waiting.backend, waiting.facts.device)
    if identity not in _failures:
        if is_capturing():
            raise NotYetChecked(
                f"its kernels have not yet checked themselves on Triton {triton_version()}, and cannot during capture"
            )
        _failures[identity] = on_fresh_thread(lambda: _failure(random_pass, waiting), waiting.facts.device)
    if failure := _failures[identity]:
        raise KernelUnavailable(failure)


def _failure(random_pass: RandomPass, waiting: Plan) -> str | None:
    call = random_pass.call(waiting.facts.device)
    results = Plan(call, waiting.backend, waiting.facts).build(meanwhile=waiting.launches)(list(call.given.values()))
    index, error = worst_error(results, random_pass.expected(call))
    if error <= random_pass.tolerance(call):
        return None
    return f"on Triton {triton_version()}, its self-check has relative error {error:.1e} in {list(call.results)[index]}"
