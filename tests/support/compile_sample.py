"""Compiles a sample of every kernel's launches for one target, and prints a line of JSON for each.

Usage: python -m support.compile_sample ARCH SEED. Each target and seed draws another sample, so that together they
cover many variants in the time that one could.
"""

import importlib
import json
import pkgutil
import random
import sys
from functools import partial

import torch
import triton

import trinorm
from support.targets import META, TARGETS, compile_launches, spilled_bytes
from trinorm.cli.common import all_tunables, usable
from trinorm.runtime import device
from trinorm.runtime.launch import recording

TUNED_ARCH = "sm_90"
# Where shared memory runs out first, and where no load is aligned.
AWKWARD = (([1024], torch.float32), ([1024], torch.bfloat16), ([50], torch.float16))


def trial(tunable, key, facts):
    tunable.trial(key, facts).prepare(tunable.config(key, facts))()


def kernels_of(run):
    with recording(run=False) as records:
        run()
    return {launch.name for launch, _ in records}


def sample(runs, count, chance, reached):
    """`count` of these named functions, and any other that launches a kernel which none has reached yet."""
    for index, (name, run) in enumerate(chance.sample(runs, len(runs))):
        if (new := kernels_of(run) - reached) or index < count:
            reached |= new
            yield name, run


def trials(tunable, keys, facts):
    return [(f"{tunable.name} {key} {tunable.config(key, facts)}", partial(trial, tunable, key, facts)) for key in keys]


def triangle_call(length, c, h, dtype, mask_dtype, *, bias, training, **options):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device=META, requires_grad=training)

    layers = dict.fromkeys(("left", "right", "left_gate", "right_gate"), (h, c))
    layers |= {"norm_in": (c,), "norm_out": (h,), "out": (c, h), "out_gate": (h if "gate" in options else c, c)}
    weights = {f"{name}_weight": empty(*shape) for name, shape in layers.items()}
    weights |= {f"{name}_bias": empty(shape[0]) for name, shape in layers.items() if bias}
    mask = mask_dtype and torch.empty(1, length, length, dtype=mask_dtype, device=META)
    x = empty(1, length, length, c)
    update = partial(trinorm.triangle_multiply, x, trinorm.TriangleWeights(**weights), mask, **options)
    with torch.no_grad():
        update()
    if training:
        update().backward(torch.empty_like(x))


def add_norm_call(rows, width):
    x, residual, weight, bias = (
        torch.empty(shape, dtype=dtype, device=META, requires_grad=True)
        for shape, dtype in (((rows, width), torch.bfloat16), ((rows, width), None), (width, None), (width, None))
    )
    results = trinorm.add_layer_norm(x, residual, (width,), weight, bias, weight_offset=1.0)
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


# The options and the helper kernels that no trial has, through the public functions.
CALLS = (
    partial(triangle_call, 1001, 128, 128, torch.bfloat16, torch.bool, bias=True, training=True, add_input=True),
    partial(
        triangle_call,
        768,
        384,
        128,
        torch.float32,
        torch.int64,
        bias=False,
        training=False,
        gate="before",
        precision="float16",
    ),
    partial(
        triangle_call, 37, 50, 24, torch.float32, None, bias=True, training=True, gate="before", direction="incoming"
    ),
    partial(
        triangle_call,
        4097,
        64,
        128,
        torch.float16,
        torch.float32,
        bias=True,
        training=False,
        memory="low",
        inplace=True,
    ),
    partial(add_norm_call, 3, 100_003),
    partial(add_norm_call, (1 << 23) + 16, 256),
)


def work(facts, seed):
    """Each piece of work: its name, the function that launches it, and whether its kernels must not spill."""
    chance, reached, is_tuned = random.Random(f"{seed} {facts.arch}"), set(), facts.arch == TUNED_ARCH
    for tunable in usable(all_tunables(), facts):
        keys = tunable.keys(None, None)
        if not is_tuned:
            keys = [chance.choice(tunable.keys(*chance.choice(AWKWARD)) or keys)]
        yield from ((*piece, is_tuned) for piece in sample(trials(tunable, keys, facts), 2, chance, reached))
    calls = [(f"{call.func.__name__} {call.args} {call.keywords}", call) for call in CALLS]
    yield from ((*piece, False) for piece in sample(calls, 2 if is_tuned else 0, chance, reached))


def entry_points():
    """The jit functions that no other one calls."""
    functions = set()
    for folder in ("norm.triton", "triangle_multiply.triton", "triangle_multiply.hopper"):
        package = importlib.import_module(f"trinorm.ops.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            members = vars(importlib.import_module(module.name)).values()
            functions |= {member.fn for member in members if isinstance(member, triton.JITFunction)}
    called = {name for function in functions for name in function.__code__.co_names}
    return sorted({function.__name__ for function in functions if ".ops." in function.__module__} - called)


def main(arch, seed):
    facts = TARGETS[arch]
    device._read_facts = lambda _: facts
    print(json.dumps({"triton": triton.__version__, "entry_points": entry_points() if arch == TUNED_ARCH else []}))
    for case, run, is_tuned in work(facts, seed):
        try:
            kernels = compile_launches(run, facts)
            assert kernels, "no kernel was launched"
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            print(json.dumps({"case": case, "error": f"{type(error).__name__}: {str(error)[-1000:]}"}))
            continue
        for kernel in {kernel.hash: kernel for kernel in kernels}.values():
            spilled = spilled_bytes(kernel) if is_tuned else 0
            print(
                json.dumps({"case": case, "kernel": kernel.name, "shared": kernel.metadata.shared, "spilled": spilled})
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
