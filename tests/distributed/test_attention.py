"""Sharded triangle attention in real processes. Each rank's part of a test is in `support.sharded_attention`."""

import pytest
import torch
from support import sharded_attention as on_each_rank


@pytest.mark.parametrize("options", [{"add_input": True, "memory": "low"}, {"node": "ending", "transpose_bias": True}])
def test_the_kernels_match_one_process(teams, options):
    kernels = teams[3](on_each_rank.check, 4, torch.float32, 1e-5, backend="triton", **options)
    assert [{"attention_kernel", "bias_backward_kernel"} <= ran for ran in kernels] == [True, True, False]


@pytest.mark.parametrize(("count", "length", "scale_shape"), [(2, 1, None), (2, 7, (1, 7, 1, 1)), (3, 5, (1, 5, 16))])
@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize("flag", [False, True])
def test_uneven_shards_and_every_option_in_float64(teams, count, length, scale_shape, node, flag):
    options = {"node": node, "transpose_bias": flag, "add_input": not flag}
    teams[count](on_each_rank.check, length, torch.float64, 1e-10, scale_shape, **options)


def test_every_rank_refuses_alike_before_any_collective(teams):
    first, *others = teams[3](on_each_rank.refusals)
    assert others == [first] * 2
