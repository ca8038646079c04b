"""The sharded triangle update in real processes. Each rank's part of a test is in `support.sharded_triangles`."""

import random

import pytest
import torch
from support import sharded_triangles as on_each_rank


@pytest.mark.parametrize(
    ("count", "length", "width", "hidden", "options"),
    [
        (2, 5, 8, 5, {"direction": "incoming", "gate": "before", "dtype": torch.float16, "memory": "low"}),
        (2, 2, 136, 4, {"autocast": torch.bfloat16}),  # wide enough for streamed maps
        (3, 7, 8, 4, {"add_input": True}),
        (4, 5, 8, 6, {"direction": "incoming", "dtype": torch.bfloat16}),
    ],
)
def test_the_kernels_match_one_process(teams, count, length, width, hidden, options):
    stages = teams[count](on_each_rank.check_accuracy, length, width, hidden, backend="triton", **options)
    has_rows = [rank * -(-length // count) < length for rank in range(count)]
    assert list(map(on_each_rank.is_fused, stages)) == has_rows


@pytest.mark.parametrize("options", [{"dtype": torch.float16}, {"autocast": torch.bfloat16, "add_input": True}])
def test_the_torch_back_end_is_as_accurate(teams, options):
    assert teams[3](on_each_rank.check_accuracy, 19, 16, 8, backend="torch", **options) == [set()] * 3


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    ("length", "hidden", "batch"),
    [
        (1, 1, ()),
        (2, 7, (1,)),
        (5, 3, (2, 3)),
        (16, 12, (1,)),
        (18, 43, (3,)),
        (5, 125, ()),
        (0, 2, (1,)),
        (3, 2, (0,)),
    ],
)
def test_any_size_and_option_in_float64(teams, count, length, hidden, batch):
    choose = random.Random(f"{count} {length} {hidden}").choice
    for direction, message_bytes in zip(("outgoing", "incoming"), choose([(0, 1 << 20), (1 << 20, 0)]), strict=True):
        teams[count](
            on_each_rank.check_exactly,
            length,
            hidden,
            batch,
            choose(["none", "plain", "sharded", "replicated", "broadcast"]),
            choose(["plain", "replicated"]),
            message_bytes,
            choose([None, "low"]),
            direction=direction,
            gate=choose(["after", "before"]),
            add_input=choose([False, True]),
        )


def test_in_place_on_strided_rows(teams):
    assert all(ran >= {"project", "finish"} for ran in teams[2](on_each_rank.check_strided_input))


def test_fp16_sums_stay_in_range(teams):
    teams[2](on_each_rank.check_large_fp16_sums, backend="torch")


def test_a_kernel_that_fails_on_one_rank_repeats_no_collective(teams):
    failing, other = teams[2](on_each_rank.check_a_failing_kernel)
    assert len(failing) == 1 and "no such instruction" in failing[0]
    assert other == []


@pytest.mark.parametrize("check", ["check_autograd", "check_compat", "check_reordered_mesh", "check_update_scale"])
def test_it_works_with(teams, check):
    teams[3](getattr(on_each_rank, check))


def test_inside_a_compiled_function(teams):
    teams[2](on_each_rank.check_compiled)


@pytest.mark.parametrize("wrapper", ["ddp over replicas", "ddp over all ranks", "fully_shard"])
def test_the_module_under_data_parallelism(teams, wrapper):
    teams[4](on_each_rank.check_data_parallel_module, wrapper)


def test_every_rank_raises_the_same_error_before_any_collective(teams):
    first, *others = teams[3](on_each_rank.refusals)
    assert others == [first] * 2


@pytest.mark.parametrize("count", [2, 3, 4])
def test_memory_and_traffic_follow_their_formulas(teams, count):
    length, width = 192, 48
    buffers = 6 / width
    # In training the result is still held during the backward pass, which makes 5 shares 6.
    # The portable kernels also hold the normalized input, padded to 64 channels.
    training = 6 + 64 / width
    for options, shares, kept_shares, exchanges in [
        ({}, 3, 0, 3),
        ({"memory": "low"}, 2, 0, 3),
        ({"inplace": True}, 2, 0, 3),
        ({"training": True}, training, 3, 6),
        ({"training": True, "memory": "low"}, training, 0, 9),
    ]:
        for peak, sent, kept in teams[count](on_each_rank.usage, length, width, **options):
            assert shares / count <= peak <= shares / count + buffers + 1e-9, options
            assert sent == pytest.approx(exchanges * (count - 1) / count**2)
            assert kept == pytest.approx(kept_shares / count)
