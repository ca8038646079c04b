"""`inplace=True` and the low-memory path of inference."""

import pytest
import torch
from support.faults import run_out_of_memory
from support.triangles import assert_right, make_case, run_kernels

import trinorm
from trinorm.ops.triangle_multiply.blocked import block_length


@pytest.mark.parametrize(
    ("direction", "width", "gate", "inplace"),
    [
        ("outgoing", 8, "after", True),
        ("incoming", 8, "before", True),
        ("incoming", 136, "after", True),
        ("outgoing", 8, "after", False),
    ],
)
def test_low_memory_matches_the_definition(device, direction, width, gate, inplace):
    x, weights, mask = make_case(device, 18, width, 8, dtype=torch.bfloat16, gate=gate)
    options = {"direction": direction, "gate": gate, "add_input": True}
    given = x.clone()
    y = run_kernels(given, weights, mask, memory="low", inplace=inplace, **options)
    assert (y is given) if inplace else torch.equal(given, x)
    assert_right(y, x, weights, mask, **options)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(1, 2), lambda x: x[..., ::2]])
def test_in_place_gives_the_out_of_place_bits(device, view):
    storage = torch.randn(2, 4, 4, 16, device=device)
    x = view(storage)
    _, weights, mask = make_case(device, 4, x.shape[-1], 8)
    expected, version = run_kernels(x, weights, mask), x._version
    assert run_kernels(x, weights, mask, inplace=True) is x
    assert torch.equal(x, expected)
    assert x._version > version


def test_in_place_under_inference_mode(device):
    with torch.inference_mode():
        x, weights, mask = make_case(device, 3, 8, 8)
        original = x.clone()
        assert_right(run_kernels(x, weights, mask, inplace=True), original, weights, mask)
    with pytest.raises(RuntimeError, match="inference_mode"):
        trinorm.triangle_multiply(x, weights, inplace=True)


def test_in_place_is_refused_before_anything_is_written(device):
    x, weights, _ = make_case(device, 4, 8, 8)
    original = x.clone()
    with pytest.raises(ValueError, match="mask overlaps x"):
        trinorm.triangle_multiply(x, weights, x[..., 0], inplace=True)
    with pytest.raises(ValueError, match="elements may share memory"):
        trinorm.triangle_multiply(x[:1].expand(4, 4, 8), weights, inplace=True)
    weights.out_weight.requires_grad_()
    with pytest.raises(RuntimeError, match="out_weight requires one"):
        trinorm.triangle_multiply(x, weights, inplace=True)
    assert torch.equal(x, original)


@pytest.mark.parametrize(("memory", "allocations"), [(None, 5), ("low", 6)])
def test_running_out_of_memory_at_the_last_buffer_loses_nothing(device, monkeypatch, memory, allocations):
    x, weights, mask = make_case(device, 18, 8, 8)
    original = x.clone()
    run_out_of_memory(monkeypatch, at=allocations)
    with pytest.raises(torch.OutOfMemoryError, match=r'memory="low".*inplace=True'):
        trinorm.triangle_multiply(x, weights, mask, inplace=True, memory=memory)
    assert torch.equal(x, original)


def test_two_blocks_stay_under_half_a_pair_tensor():
    assert all(0 < 2 * block_length(length) < length / 2 for length in range(65, 12000))
