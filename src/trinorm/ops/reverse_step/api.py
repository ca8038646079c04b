"""The function that `patch` calls, its checks and its cases."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.reverse_step import reference
from trinorm.ops.reverse_step.reference import Options
from trinorm.runtime.operation import Case, Cases, Operation, blank
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


class Draws(NamedTuple):
    """Normal random numbers for each sample."""

    quaternions: Tensor  # [S, 4]
    shifts: Tensor  # [S, 3]
    noise: Tensor  # [S, A, 3]


def reverse_step(
    x: Tensor, factors: Tensor, update: Tensor | None, atom_weight: Tensor, draws: Draws | None, *, aligns: bool
) -> Tensor:
    """From one step's noisy coordinates, `[S, A, 3]`, to the next one's. `factors` are skip, out, stride and spread.

    With the denoiser's `update`: `denoised = skip * x + out * update`; if it `aligns`, `x` is moved rigidly onto that,
    by each `atom_weight`; and `x += stride * (x - denoised)`. Then, with `draws`, `x` is centred, turned and shifted
    at random, and gets `spread * noise`.
    """
    return _run((x, factors, update, atom_weight, *(draws or [None] * 3)), (aligns,))[0]  # type: ignore[no-any-return]


def _shapes(samples: int, atoms: int) -> dict[str, tuple[int, ...]]:
    points = (samples, atoms, 3)
    drawn = {"quaternions": (samples, 4), "shifts": (samples, 3), "noise": points}
    return {"x": points, "factors": (4,), "update": points, "atom_weight": (atoms,), **drawn}


def _check(inputs: Tensors, autocast: torch.dtype | None, aligns: bool) -> Options:
    x = inputs["x"]
    arguments.check_float_tensor("x", x)
    if x.dim() != 3:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (S, A, 3)")
    absent = [*(["update"] if inputs["update"] is None else []), *(Draws._fields if inputs["noise"] is None else [])]
    shapes = {name: shape for name, shape in _shapes(*x.shape[:2]).items() if name not in absent}
    arguments.check_weights(inputs, shapes, "x")
    return Options(bool(aligns), x.dtype)


def _case(samples: int, atoms: int, *absent: str, name: str = "") -> Case:
    shapes = _shapes(samples, atoms)
    inputs = {field: blank(shape, torch.float32) for field, shape in shapes.items() if field not in absent}
    return Case(inputs, (True,), name)


def _examples(on_gpu: bool) -> Iterator[Case]:
    atoms = 3333 if on_gpu else 9
    yield _case(3 if on_gpu else 1, atoms, name="reverse_step")
    yield _case(2, atoms, "update")
    yield _case(1, atoms, *Draws._fields)


_INPUTS = tuple(_shapes(0, 0))
REVERSE_STEP = Operation(
    name="reverse_step",
    is_private=True,
    inputs=_INPUTS,
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, options.out_dtype)},
    reference=reference.reverse_step,
    planners="trinorm.ops.reverse_step.plan",
    # Nothing in it is tuned.
    cases=Cases(_examples, lambda widths, dtype: [] if widths else [_case(1, 3072)], lambda given, options: []),
    constants=_INPUTS,
)
_run = tie(REVERSE_STEP)
