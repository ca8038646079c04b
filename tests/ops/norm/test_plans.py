"""Tilings and plans, without running a kernel."""

import pytest
import torch
from support.accuracy import relative_error

from trinorm.ops.norm.formula import Formula
from trinorm.ops.norm.plan import plan_forward
from trinorm.ops.norm.tilings import NormKey
from trinorm.ops.norm.tunables import FORWARD, TUNABLES
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.launch import recording

H100 = DeviceFacts(torch.device("meta"), "H100", "sm_90", 132, 232448, 80 << 30, 3352)
FORMULA = Formula(1, 1, 1, True, 1e-5, 0.0, torch.bfloat16, None)


def launches(rows, width, strides=None, choose=FORWARD.heuristic):
    x = torch.empty_strided((rows, width), strides or (width, 1), dtype=torch.bfloat16, device="meta")
    with recording(run=False) as records:
        plan_forward(x, None, FORMULA, H100, choose)(x, None, None, None)
    return [launch for launch, _ in records]


@pytest.mark.parametrize(
    ("rows", "width", "strides", "large"),
    [(2**22, 256, None, False), (2**23 + 16, 256, None, True), (3, 64, (2**30, 1), True), (3, 64, (1, 2**26), True)],
)
def test_offsets_are_64_bit_where_they_must_be(rows, width, strides, large):
    [launch] = launches(rows, width, strides)
    assert launch.settings["LARGE"] == large
    assert launch.grid[1:] == (1, 1)


def test_a_few_very_wide_rows_fill_the_gpu():
    scan, _, normalize = launches(2, 2**22)
    assert scan.grid == normalize.grid
    assert scan.grid[0] * scan.grid[1] >= 128


@pytest.mark.parametrize("width", [768, 2**17])
def test_new_lengths_need_few_keys_and_compilations(width):
    keys = set()

    def choose(key, facts):
        keys.add(key)
        return FORWARD.heuristic(key, facts)

    variants = {
        (launch.name, *(value for name, value in launch.settings.items() if name.isupper()))
        for rows in range(1, 9000, 37)
        for launch in launches(rows, width, choose=choose)
    }
    assert len(keys) <= 2
    assert len(variants) <= 8


@pytest.mark.parametrize("tunable", TUNABLES, ids=lambda tunable: tunable.name)
@pytest.mark.parametrize("form", [(True, True, "neither"), (False, False, "input"), (True, False, "output")], ids=str)
def test_a_trial_agrees_with_its_expectation(tunable, form, device):
    key, facts = NormKey(64, "bfloat16", *form, "small"), device_facts(device)
    trial = tunable.trial(key, facts)
    results = trial.prepare(tunable.candidates(key, facts)[-1])()
    for result, expected in zip(results, trial.expected(), strict=True):
        assert relative_error(result, expected.double()) < trial.tolerance
