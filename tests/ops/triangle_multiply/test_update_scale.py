"""`update_scale`, in the shapes of the models' dropout masks."""

import pytest
import torch
from support.triangle_gradients import assert_gradients_are_accurate, assert_same, draw, gradients
from support.triangles import assert_right, definition, run_kernels

import trinorm
from trinorm.runtime.plan.launch import recording

SHAPES = {
    "rows": lambda n, c: (2, n, 1, 1),
    "columns": lambda n, c: (2, 1, n, 1),
    "shared by the rows": lambda n, c: (1, n, c),
    "shared by the columns": lambda n, c: (2, n, 1, c),
    "one number": lambda n, c: (),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_values_and_gradients(shape, device):
    length, width = (70, 128) if device.type == "cuda" else (9, 32)
    x, weights, mask, dy = draw(length, width, width, device, batch=(2,), dtype=torch.bfloat16, bias=False)
    scale = 1.5 * (torch.rand(shape(length, width), device=device) > 0.25) + 0.25
    options = {"add_input": True, "update_scale": scale}
    with recording() as records:
        assert_right(run_kernels(x, weights, mask, **options), x, weights, mask, **options)
    assert any(tensor is not None and tensor.data_ptr() == scale.data_ptr() for tensor in records[-1][1])
    assert_gradients_are_accurate(x, weights, mask, dy, **options)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_a_strided_boolean_scale_in_blocks(direction, device):
    x, weights, mask, _ = draw(18, 8, 4, device, batch=())
    options = {"direction": direction, "update_scale": torch.rand(8, 18, 18, device=device).permute(2, 1, 0) > 0.5}
    assert_right(run_kernels(x, weights, mask, memory="low", **options), x, weights, mask, **options)


def test_a_scale_that_needs_a_gradient_gets_it(device):
    inputs, scales = draw(3, 8, 8, device), torch.rand(3, 1, 8, device=device).expand(2, 3, 1, 8)

    def with_scale(function, scale):
        results = gradients(function, *inputs, update_scale=scale)
        y = function(*inputs[:3], update_scale=scale)
        return results | {"scale": torch.autograd.grad(y, scale, inputs[3])[0]}

    ours, plain = (scale.clone().requires_grad_() for scale in scales)
    assert_same(with_scale(trinorm.triangle_multiply, ours), with_scale(definition, plain), 1e-5)
