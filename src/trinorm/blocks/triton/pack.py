"""Copies weights into the layout in which kernels read them, in one launch.

Each call packs them anew, because optimizers change them in place.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two


class Piece(NamedTuple):
    """`factor * source`, at the start of a larger target whose rest gets zeros. Without a source, all of it does.

    The target is a view of a buffer. It has the source's dimensions, and its rows are contiguous. A further leading
    dimension deals the rows, or a vector's entries, to groups that lie apart.
    """

    source: Tensor | None
    target: Tensor
    factor: float = 1.0


@contextlib.contextmanager
def packing_together(plan: Plan) -> Iterator[None]:
    """All that is packed in here takes one launch, ahead of every other step. TF32's own rounding takes another."""
    plan.pieces = []
    yield
    asked, plan.pieces = plan.pieces, None
    with plan.once(first=True):
        for rounds in {arithmetic == "tf32" for _, arithmetic in asked}:
            pieces = [piece for piece, arithmetic in asked if (arithmetic == "tf32") == rounds]
            pack(plan, pieces, "tf32" if rounds else "ieee")


def pack(plan: Plan, pieces: Sequence[Piece], arithmetic: str) -> None:
    """Matrices are rounded as operands of this arithmetic."""
    if plan.pieces is not None:
        plan.pieces += [(piece, arithmetic) for piece in pieces]
        return
    sources = list({id(piece.source): piece.source for piece in pieces if piece.source is not None}.values())
    buffers = {piece.target.untyped_storage(): piece.target.as_strided((1,), (1,), 0) for piece in pieces}
    described = []
    for source, target, _ in pieces:
        is_matrix = source is not None and source.dim() == 2
        groups = target.view(1 if target.is_contiguous() else len(target), -1)
        rows, columns = (0, 0) if source is None else (1, *source.shape)[-2:]
        strides = (0, 0) if source is None else (0, *source.stride())[-2:]
        from_place = (next((at for at, each in enumerate(sources) if each is source), -1), rows, columns, *strides)
        to_place = (list(buffers).index(target.untyped_storage()), target.storage_offset(), groups.stride(0))
        sizes = (groups.numel(), groups.shape[1], target.shape[-1] if is_matrix else target.numel())
        described.append((*from_place, *to_place, *sizes, is_matrix))
    longest = max(piece.target.numel() for piece in pieces)
    # The interpreter pays for each program, and a GPU for the longest one.
    block = 1024 if plan.facts.is_gpu else min(next_power_of_two(longest), 1 << 16)
    plan.launch(
        pack_kernel,
        (ceil_div(longest, block), len(pieces)),
        tuple(sources),
        tuple(buffers.values()),
        PIECES=tuple(described),
        FACTORS=tuple(piece.factor for piece in pieces),
        PRECISION=dot_precision(arithmetic, plan.facts),
        RELEASE_NEXT=plan.facts.capability >= 90,
        BLOCK=block,
    )


@triton.jit
def pack_piece(
    Sources, Buffers, index, PRECISION: tl.constexpr, FACTOR: tl.constexpr,
    SOURCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROW_STEP: tl.constexpr, COLUMN_STEP: tl.constexpr,
    BUFFER: tl.constexpr, OFFSET: tl.constexpr, GROUP_STEP: tl.constexpr,
    LENGTH: tl.constexpr, GROUP: tl.constexpr, PADDED_COLUMNS: tl.constexpr, IS_MATRIX: tl.constexpr,
):  # fmt: skip
    values = tl.zeros(index.shape, tl.float32)
    if SOURCE >= 0:
        row, column = (index // PADDED_COLUMNS).to(tl.int64), (index % PADDED_COLUMNS).to(tl.int64)
        values = tl.load(
            Sources[SOURCE] + row * ROW_STEP + column * COLUMN_STEP, (row < ROWS) & (column < COLUMNS), 0.0
        )
        values = values.to(tl.float32) * FACTOR
    Target = Buffers[BUFFER] + OFFSET
    if IS_MATRIX:
        values = to_operand(values, Target.dtype.element_ty, PRECISION)
    tl.store(Target + index // GROUP * GROUP_STEP + index % GROUP, values, index < LENGTH)


@triton.jit
def pack_kernel(
    Sources, Buffers, PIECES: tl.constexpr, FACTORS: tl.constexpr,
    PRECISION: tl.constexpr, RELEASE_NEXT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    if RELEASE_NEXT:
        # A dependent launch may start now. It waits for this kernel's end before it reads anything.
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
    # Each piece has programs of its own, so that no program waits for memory twice.
    index, own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    for piece in tl.static_range(len(PIECES)):
        if own == piece:
            # Triton 3.3 indexes only a constant's value, and unpacks only its own tuples, which cannot hold a float.
            pack_piece(
                Sources, Buffers, index, PRECISION,
                tl.constexpr(FACTORS).value[piece], *tl.tuple(tl.constexpr(PIECES).value[piece]),
            )  # fmt: skip
