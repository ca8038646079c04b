"""Plans, without running a kernel."""

import pytest
import torch
from support.targets import TARGETS

from trinorm.ops.norm.api import NORM
from trinorm.ops.norm.options import Options
from trinorm.runtime.operation import Case, blank
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.verify.random_pass import RandomPass

OPTIONS = Options(1, 1, 1, True, 1e-5, 0.0, torch.bfloat16, None)


def planned(rows, width, strides=None):
    x = torch.empty_strided((rows, width), strides or (width, 1), dtype=torch.bfloat16, device="meta")
    return Plan(NORM.forward_call(dict.fromkeys(NORM.inputs) | {"input": x}, OPTIONS), "triton", TARGETS["sm_90"])


@pytest.mark.parametrize(
    ("rows", "width", "strides", "large"),
    [(2**22, 256, None, False), (2**23 + 16, 256, None, True), (3, 64, (2**30, 1), True), (3, 64, (1, 2**26), True)],
)
def test_offsets_are_64_bit_where_they_must_be(rows, width, strides, large):
    [launch] = planned(rows, width, strides).launches
    assert launch.settings["LARGE"] == large
    assert launch.grid[1:] == (1, 1)


@pytest.mark.parametrize(("width", "is_once"), [(40000, True), (40001, False), (2**18, False)])
def test_wide_rows_are_read_once_where_registers_allow(width, is_once, monkeypatch):
    monkeypatch.setenv("TRINORM_IGNORE_CACHE", "1")
    case = Case({"input": blank((4096, width), torch.bfloat16)}, OPTIONS)
    calls = [RandomPass(NORM, case, is_backward).call(torch.device("meta")) for is_backward in (False, True)]
    names = [launch.name for call in calls for launch in Plan(call, "triton", TARGETS["sm_90"]).launches]
    assert ("norm_forward" in names) == ("norm_segment_sums" not in names) == is_once


def test_a_few_very_wide_rows_fill_the_gpu():
    scan, _, normalize = planned(2, 2**22).launches
    assert scan.grid == normalize.grid
    assert scan.grid[0] * scan.grid[1] >= 128


@pytest.mark.parametrize("width", [768, 2**17])
def test_new_lengths_need_few_keys_and_compilations(width):
    plans = [planned(rows, width) for rows in range(1, 9000, 37)]
    variants = {
        (launch.name, *(value for name, value in launch.settings.items() if name.isupper()))
        for plan in plans
        for launch in plan.launches
    }
    assert len({key for plan in plans for key in plan.configs}) <= 2
    assert len(variants) <= 8
