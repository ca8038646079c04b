"""The launches of attention, for any plan that has a `Problem`."""

from torch import Tensor

from trinorm.ops.attention.problem import MANY_ROWS, Problem
from trinorm.ops.attention.triton.bias_backward import bias_backward
from trinorm.ops.attention.triton.copy import with_aligned_rows
from trinorm.ops.attention.triton.forward import forward
from trinorm.ops.attention.triton.keys_backward import keys_backward
from trinorm.ops.attention.triton.queries_backward import queries_backward
from trinorm.ops.attention.triton.upstream import read_upstream
from trinorm.runtime.plans import Plan


def attend(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    """`statistics` is fp32 of `statistics_shape`, for a backward pass."""
    forward(plan, problem._replace(bias=_quick_to_read(plan, problem.bias, problem)), out, statistics)


def statistics_shape(q: Tensor) -> tuple[int, ...]:
    return (*q.shape[:3], 2, q.shape[3])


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
    dq, dk, dv = gradients
    upstream = read_upstream(plan, problem, *kept, gradient, operand)
    if dk is not None and dv is not None:
        transposed = problem._replace(bias=_quick_to_read(plan, problem.bias[..., : dk.shape[3]].mT, problem))
        keys_backward(plan, transposed, upstream, dk, dv)
    if dq is not None or wants_bias:
        problem = problem._replace(bias=_quick_to_read(plan, problem.bias, problem))
    shares = bias_backward(plan, problem, upstream) if wants_bias else None
    if dq is not None:
        queries_backward(plan, problem, upstream, dq)
    return shares


def _quick_to_read(plan: Plan, bias: Tensor, problem: Problem) -> Tensor:
    is_worth_it = problem.q.shape[1] >= MANY_ROWS and not _is_broadcast(bias)
    return with_aligned_rows(plan, bias) if is_worth_it else bias


def _is_broadcast(bias: Tensor) -> bool:
    return any(size > 1 and step == 0 for size, step in zip(bias.shape[1:], bias.stride()[1:], strict=True))
