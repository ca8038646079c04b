"""The function that `patch` proves, and the operation that it runs on a whole stack."""

import torch

from trinorm.ops import arguments
from trinorm.ops.pairformer.cases import CASES
from trinorm.ops.pairformer.parts import MASKS, PAIR_PARTS, PARTS, WEIGHTS, Options, part_call
from trinorm.runtime.arithmetic import choose_arithmetic, resolved
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors

_INPUTS = ("z", "s", *MASKS, *WEIGHTS)


def _check(
    inputs: Tensors,
    autocast: torch.dtype | None,
    eps: float,
    transpose_bias: bool,
    single_heads: int,
    single_in_fp32: bool,
    precision: str | None,
    memory: str | None,
) -> Options:
    z, s = inputs["z"], inputs["s"]
    arguments.check_precision(precision)
    arguments.check_memory(memory)
    arguments.check_float_tensor("z", z)
    if s is not None:
        arguments.check_float_tensor("s", s)
        arguments.check_device("s", s, z)
    dtype = autocast or z.dtype
    single = torch.promote_types(dtype, torch.float32) if single_in_fp32 else dtype
    arithmetics = choose_arithmetic(dtype, precision), choose_arithmetic(single, precision)
    options = Options(float(eps), bool(transpose_bias), single_heads, *arithmetics, memory == "low")
    # The planner sees only meta tensors, for which TF32 is never on.
    of_single = resolved(options._replace(arithmetic=options.single_arithmetic), z.device).arithmetic
    options = resolved(options._replace(single_arithmetic=of_single), z.device)
    for part in PAIR_PARTS if s is None else PARTS:
        part_call(part, inputs, options, z, s)
    if s is not None and (inputs["single_attention_norm_weight"] is None or s.shape[:-1] != z.shape[:-2]):
        raise ValueError(f"s has shape {tuple(s.shape)}, expected {(*z.shape[:-2], 'C')} and a norm for its attention")
    return options


def _reference(inputs: Tensors, options: Options) -> Tensors:
    z, s = inputs["z"], inputs["s"]
    for part, operation in PAIR_PARTS.items():
        z = operation.reference(*part_call(part, inputs, options, z))["y"]
    if s is not None:
        s = s + PARTS["single_attention"].reference(*part_call("single_attention", inputs, options, z, s))["y"]
        s = PARTS["single_transition"].reference(*part_call("single_transition", inputs, options, z, s))["y"]
    return {"new_z": z, "new_s": s}


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape | None]:
    return {f"new_{name}": None if (x := inputs[name]) is None else Shape(x.shape, x.dtype) for name in "zs"}


# Without `s` it is a pair block. Each part has a mask of its own, as its operation takes it.
PAIRFORMER = Operation(
    name="pairformer",
    is_private=True,
    inputs=_INPUTS,
    outputs=("new_z", "new_s"),
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=_reference,
    planners="trinorm.ops.pairformer.plan",
    cases=CASES,
    constants=_INPUTS,
    overwrites={"new_z": "z", "new_s": "s"},
    changing=WEIGHTS,
    remedy='Try memory="low".',
)
