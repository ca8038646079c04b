"""The fused backward's values, against float64 and beside eager PyTorch's."""

import dataclasses

import pytest
import torch
from support.triangle_gradients import (
    assert_gradients_are_accurate,
    assert_same,
    draw,
    exact_gradients,
    fused_gradients,
    stages_in,
    trainable,
)
from support.triangles import cast

import trinorm
from trinorm.runtime.launch import recording
from trinorm.runtime.plans import forget_plans

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("length", "width", "hidden", "dtype", "direction", "gate", "bias", "add_input"),
    [
        (7, 24, 20, FP32, "outgoing", "after", True, False),
        (5, 50, 33, FP32, "incoming", "before", True, True),
        (9, 64, 64, BF16, "incoming", "after", False, True),
        (8, 32, 48, FP16, "outgoing", "before", False, False),
        (4, 130, 70, BF16, "outgoing", "after", True, False),
        (3, 70, 130, FP16, "incoming", "before", True, False),
    ],
)
def test_gradients_are_as_accurate_as_eager(device, length, width, hidden, dtype, direction, gate, bias, add_input):
    inputs = draw(length, width, hidden, device, dtype=dtype, gate=gate, bias=bias)
    assert_gradients_are_accurate(*inputs, direction=direction, gate=gate, add_input=add_input)
