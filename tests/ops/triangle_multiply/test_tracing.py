"""The forward pass under the compiler, fake tensors and function transforms."""

import pytest
import torch
from support.triangles import definition, make_case
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map

import trinorm
from trinorm.runtime.plan.launch import recording


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_length_under_autocast(device):
    def update(x, weights, mask, eps):
        with torch.autocast(device.type, torch.bfloat16):
            return trinorm.triangle_multiply(x, weights, mask, direction="incoming", eps=eps)

    compiled = torch.compile(update, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((5, "default"), (7, "fail_on_recompile")):
        arguments = (*make_case(device, length, 16, 8, leading=(2,)), 1e-3)
        with recording() as records, torch.compiler.set_stance(stance):
            y = compiled(*arguments)
        assert records
        assert torch.equal(y, update(*arguments))


def test_fake_cuda_tensors_get_the_real_dtype_and_strides():
    _, weights, _ = make_case("cpu", 1, 8, 8)
    with FakeTensorMode(), recording() as records:
        weights = tree_map(lambda weight: torch.empty(weight.shape, device="cuda"), weights)
        x = torch.empty_strided((3, 3, 8), (8, 24, 1), device="cuda", dtype=torch.bfloat16)
        y = trinorm.triangle_multiply(x, weights)
    assert (y.dtype, y.stride(), y.device.type, records) == (torch.bfloat16, (24, 8, 1), "cuda", [])


def test_vmap(device):
    x, weights, mask = make_case(device, 3, 8, 8, leading=(2,))
    y = torch.vmap(trinorm.triangle_multiply, in_dims=(0, None, 0))(x, weights, mask)
    torch.testing.assert_close(y, definition(x, weights, mask))


def test_missing_biases_are_no_leaves():
    _, weights, _ = make_case("cpu", 1, 8, 8, bias=False)
    assert len(tree_leaves(weights)) == 10
    assert tree_map(torch.Tensor.half, weights).left_bias is None
