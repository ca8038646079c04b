"""Every operation with the configurations that other cards get. With `DISABLE_MMA_V3=1`, an H100 stands in for them."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from trinorm.bench.case import Call, Case, Contest, Scale, Suite
from trinorm.bench.report import Row
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.device import device_facts
from trinorm.runtime.operation import Case as Example
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.plan.route import route
from trinorm.runtime.verify.random_pass import RandomPass, worst_error
from trinorm.tuning.buckets import both_passes

# The architecture, and the bytes of shared memory that a block may use.
_STAND_INS = {"trinorm as an A100": ("sm_80", 166_912), "trinorm in 99 KB": ("sm_89", 101_376)}


def _cases(scale: Scale) -> Iterator[Case]:
    for operation in OPERATIONS if scale == "full" else OPERATIONS[:2]:
        example = next(iter(operation.cases.examples(False))) if scale == "tiny" else _largest_usual(operation)
        shape = " × ".join(map(str, example.inputs[operation.inputs[0]].shape))
        for random_pass in both_passes([(operation, example)]):
            name = f"{operation.name} {shape} {'backward' if random_pass.is_backward else 'forward'}"
            yield Case(name, partial(_contest, random_pass), point=(name, 1) if scale == "tiny" else None)


def _largest_usual(operation: Operation) -> Example:
    examples = list(operation.cases.usual([128], None)) or list(operation.cases.usual(None, None))
    # One that is made of other operations has no usual cases of its own.
    examples = examples or list(operation.cases.examples(True))
    return max(examples, key=lambda each: sum(tensor.numel() for tensor in each.inputs.values() if tensor is not None))


def _contest(random_pass: RandomPass, device: torch.device) -> Contest:
    call, facts = random_pass.call(device), device_facts(device)
    expected = random_pass.expected(call)

    def set_up(name: str) -> Call:
        if name in _STAND_INS:
            arch, shared_memory = _STAND_INS[name]
            run = Plan(call, "triton", dataclasses.replace(facts, arch=arch, shared_memory=shared_memory)).build()
        else:
            run = route(call, facts).run
        return lambda: run(list(call.given.values()))

    def errors(results: Sequence[torch.Tensor | None]) -> dict[str, float]:
        index, error = worst_error(results, expected)
        return {list(call.results)[index]: error}

    names = [
        "trinorm",
        *(name for name, (_, size) in _STAND_INS.items() if facts.is_gpu and size <= facts.shared_memory),
    ]
    return Contest({name: partial(set_up, name) for name in names}, errors, random_pass.tolerance(call))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    instructions = "Ampere's" if os.environ.get("DISABLE_MMA_V3") == "1" else "this card's own"
    yield f"All ran on this card, the portable kernels with {instructions} tensor-core instructions."


SUITE = Suite("Every operation, configured as for other cards", _cases, _summary, precompile_bytes=12 << 30)
