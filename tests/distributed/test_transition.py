"""The transition on DTensors in real processes. Each rank's part of a test is in `support.sharded_transitions`."""

import pytest
from support import sharded_transitions as on_each_rank


@pytest.mark.parametrize(
    ("count", "dims", "mask_form", "replicate_weights", "ranks_with_rows"),
    [
        (2, [1], "plain", False, 2),
        (3, [0], "sharded", True, 2),
        (4, [0, 1], "replicated", False, 4),
        (4, [None, 2], "sharded", True, 4),
    ],
)
def test_values_and_gradients_match_one_process(teams, count, dims, mask_form, replicate_weights, ranks_with_rows):
    assert sum(teams[count](on_each_rank.check_step, dims, mask_form, replicate_weights)) == ranks_with_rows


def test_in_place(teams):
    teams[3](on_each_rank.check_in_place)


def test_every_rank_raises_the_same_error_before_any_collective(teams):
    first, *others = teams[3](on_each_rank.refusals)
    assert others == [first] * 2
