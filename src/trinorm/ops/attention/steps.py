"""The launches of attention, for any plan that has a `Problem`. A Hopper plan gets portable kernels where it must."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from trinorm.ops.attention.problem import MANY_ROWS, Problem, Upstream
from trinorm.ops.attention.triton.copy import with_aligned_rows
from trinorm.ops.attention.triton.upstream import read_upstream
from trinorm.runtime.plan.record import Plan


class Kernels(NamedTuple):
    """One back end's launches."""

    forward: Callable[[Plan, Problem, Tensor, Tensor | None], None]
    keys_backward: Callable[[Plan, Problem, Upstream, Tensor, Tensor], None]
    queries_backward: Callable[[Plan, Problem, Upstream, Tensor], None]
    bias_backward: Callable[[Plan, Problem, Upstream], Tensor]


def hopper_obstacle(problem: Problem) -> str | None:
    """Why the Hopper kernels cannot serve, if they cannot."""
    rows, head_size = problem.q.shape[1], problem.q.shape[4]
    needs = {
        "bfloat16 arithmetic": problem.arithmetic == "bfloat16",
        "heads of up to 64, in steps of 8": head_size <= 64 and head_size % 8 == 0,
        f"{MANY_ROWS} rows that share a bias": rows >= MANY_ROWS,
        "a bias for each head, query and key": not _is_broadcast(problem.bias),
        "a mask, and not a second bias": problem.keys.is_binary,
        "q, k and v in aligned rows": all(map(_is_aligned, problem[:3])),
    }
    return next((f"the Hopper kernels of attention need {need}" for need, is_met in needs.items() if not is_met), None)


def require_own_kernels(plan: Plan, problem: Problem) -> None:
    """For a plan that has no other Hopper kernels, and so should leave the call to the portable back end."""
    if plan.backend == "hopper":
        obstacle = hopper_obstacle(problem)
        plan.require(obstacle is None, str(obstacle))


def attend(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    """`statistics` is fp32 of the problem's `statistics_shape`, for a backward pass."""
    kernels = _kernels(plan, problem, out)
    kernels.forward(plan, problem._replace(bias=_quick_to_read(plan, problem.bias, problem)), out, statistics)


def attend_backward(
    plan: Plan,
    problem: Problem,
    kept: tuple[Tensor, Tensor],
    gradient: Tensor,
    operand: Tensor,
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    *,
    wants_bias: bool,
) -> Tensor | None:
    """Fill the gradients of q, k and v, and return fp32 shares `[share, batch, head, query, key]` of the bias's.

    `kept` are the output and its statistics. Its `gradient` is first written to `operand`. That may be
    the same tensor, and dq too.
    """
    (dq, dk, dv), kernels = gradients, _kernels(plan, problem, operand, *gradients)
    upstream = read_upstream(plan, problem, *kept, gradient, operand)
    if dk is not None and dv is not None:
        transposed = problem._replace(bias=_quick_to_read(plan, problem.bias[..., : dk.shape[3]].mT, problem))
        kernels.keys_backward(plan, transposed, upstream, dk, dv)
    if dq is not None or wants_bias:
        problem = problem._replace(bias=_quick_to_read(plan, problem.bias, problem))
    shares = kernels.bias_backward(plan, problem, upstream) if wants_bias else None
    if dq is not None:
        kernels.queries_backward(plan, problem, upstream, dq)
    return shares


def _quick_to_read(plan: Plan, bias: Tensor, problem: Problem) -> Tensor:
    is_worth_it = problem.q.shape[1] >= MANY_ROWS and not _is_broadcast(bias)
    return with_aligned_rows(plan, bias) if is_worth_it else bias


def _is_broadcast(bias: Tensor) -> bool:
    return any(size > 1 and step == 0 for size, step in zip(bias.shape[1:], bias.stride()[1:], strict=True))


def _kernels(plan: Plan, problem: Problem, *others: Tensor | None) -> Kernels:
    fits = hopper_obstacle(problem) is None and all(each is None or _is_aligned(each) for each in others)
    if plan.backend == "hopper" and fits:
        # Older Tritons have no Gluon.
        from trinorm.ops.attention.hopper.bias_backward import bias_backward
        from trinorm.ops.attention.hopper.forward import forward
        from trinorm.ops.attention.hopper.keys_backward import keys_backward
        from trinorm.ops.attention.hopper.queries_backward import queries_backward
    else:
        from trinorm.ops.attention.triton.bias_backward import bias_backward
        from trinorm.ops.attention.triton.forward import forward
        from trinorm.ops.attention.triton.keys_backward import keys_backward
        from trinorm.ops.attention.triton.queries_backward import queries_backward
    return Kernels(forward, keys_backward, queries_backward, bias_backward)


def _is_aligned(tensor: Tensor) -> bool:
    steps = [step for size, step in zip(tensor.shape[:4], tensor.stride(), strict=False) if size > 1]
    return tensor.stride(4) == 1 and tensor.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in steps)
