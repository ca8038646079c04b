"""The norms on DTensors in real processes. Each rank's part of a test is in `support.sharded_norms`."""

import pytest
import torch
from support import sharded_norms as on_each_rank


@pytest.mark.parametrize("name", on_each_rank.FORMS)
@pytest.mark.parametrize(
    ("count", "dims", "dtype", "replicate_weights", "ranks_with_rows"),
    [
        (2, [1], torch.bfloat16, False, 2),
        (3, [0], torch.float32, True, 2),
        (4, [0, 1], torch.float32, False, 4),
        (4, [None, 1], torch.float32, True, 4),
    ],
)
def test_values_and_gradients_match_one_process(teams, name, count, dims, dtype, replicate_weights, ranks_with_rows):
    launched = teams[count](on_each_rank.check_form, name, dims, dtype, replicate_weights, backend="triton")
    assert sum(launched) == ranks_with_rows


def test_in_place(teams):
    teams[3](on_each_rank.check_in_place)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_unused_frozen_and_overwritten_tensors(teams, backend):
    teams[3](on_each_rank.check_autograd, backend=backend)


def test_every_rank_raises_the_same_error_before_any_collective(teams):
    first, *others = teams[3](on_each_rank.refusals)
    assert others == [first] * 2
