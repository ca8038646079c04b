"""Copies the weights into the layout of `packing.Packed`."""

import triton
import triton.language as tl

from trinorm.ops.triangle_multiply.triton.tiles import find_vectors, to_operand, value_row

# Each weight has programs of its own, so that no program waits for memory twice.
PARTS = 10


@triton.jit
def pack_vector(Source, Target, index, position, LENGTH: tl.constexpr, PADDED: tl.constexpr, HALVES: tl.constexpr):
    values = tl.zeros(index.shape, tl.float32)
    if Source is not None:
        values = tl.load(Source + index, mask=index < LENGTH, other=0.0).to(tl.float32)
    tl.store(Target + position, values, mask=index < PADDED)
    tl.store(Target + HALVES + position, 0.5 * values, mask=index < PADDED)


@triton.jit
def pack_linear(
    Weight, Bias, Matrix, Biases, row, position,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PADDED_ROWS: tl.constexpr, PADDED_COLUMNS: tl.constexpr,
    HALVES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, 128 if PADDED_COLUMNS <= 128 else 512 if PADDED_COLUMNS <= 512 else 1024)[None, :]
    values = tl.load(
        Weight + row[:, None] * COLUMNS + column, mask=(row[:, None] < ROWS) & (column < COLUMNS), other=0.0
    )
    pack_vector(Bias, Biases, row, position, ROWS, PADDED_ROWS, HALVES)
    tl.store(
        Matrix + position[:, None] * PADDED_COLUMNS + column,
        to_operand(values.to(tl.float32), Matrix.dtype.element_ty, PRECISION),
        mask=(row[:, None] < PADDED_ROWS) & (column < PADDED_COLUMNS),
    )


@triton.jit
def pack_kernel(
    NormInW, NormInB, LeftW, LeftB, RightW, RightB, LeftGateW, LeftGateB, RightGateW, RightGateB,
    NormOutW, NormOutB, OutW, OutB, OutGateW, OutGateB, Inputs, Output, Vectors,
    C: tl.constexpr, H: tl.constexpr, G: tl.constexpr,
    PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, PADDED_G: tl.constexpr,
    HALVES: tl.constexpr, PRECISION: tl.constexpr, RELEASE_NEXT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    if RELEASE_NEXT:
        # A dependent launch may start now. It waits for this kernel's end before it reads anything.
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
    NormIn, NormOut, OutBias, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    left, right = value_row(0, row, PADDED_H), value_row(1, row, PADDED_H)
    part = tl.program_id(1)
    if part == 0:
        pack_linear(LeftW, LeftB, Inputs, Biases, row, left, H, C, PADDED_H, PADDED_C, HALVES, PRECISION)
    elif part == 1:
        pack_linear(RightW, RightB, Inputs, Biases, row, right, H, C, PADDED_H, PADDED_C, HALVES, PRECISION)
    elif part == 2:
        pack_linear(LeftGateW, LeftGateB, Inputs, Biases, row, left + 64, H, C, PADDED_H, PADDED_C, HALVES, PRECISION)
    elif part == 3:
        pack_linear(
            RightGateW, RightGateB, Inputs, Biases, row, right + 64, H, C, PADDED_H, PADDED_C, HALVES, PRECISION
        )
    elif part == 4:
        gate = 4 * PADDED_H + row
        pack_linear(OutGateW, OutGateB, Inputs, Biases, row, gate, G, C, PADDED_G, PADDED_C, HALVES, PRECISION)
    elif part == 5:
        pack_linear(OutW, OutB, Output, OutBias, row, row, C, H, PADDED_C, PADDED_H, HALVES, PRECISION)
    elif part == 6:
        pack_vector(NormInW, NormIn, row, row, C, PADDED_C, HALVES)
    elif part == 7:
        pack_vector(NormInB, NormIn + PADDED_C, row, row, C, PADDED_C, HALVES)
    elif part == 8:
        pack_vector(NormOutW, NormOut, row, row, H, PADDED_H, HALVES)
    else:
        pack_vector(NormOutB, NormOut + PADDED_H, row, row, H, PADDED_H, HALVES)
        tl.store(Vectors + HALVES - 1, 0.0)  # the tile counter
