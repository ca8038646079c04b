"""Which candidate wins."""

import itertools

import pytest
import torch
from support.toy_operation import Config, trial

from trinorm.tuning.search import search

RIGHT = [Config(block) for block in (64, 128, 256, 512)]


def rank(world, configs, incumbent):
    return search(trial(world.facts), configs, incumbent)


def test_the_fastest_wins_and_only_finalists_are_timed_again(world):
    ranking = rank(world, RIGHT, Config(128))
    assert ranking.winner == Config(256)
    assert {config.block: time for config, time in ranking.microseconds.items()} == world.microseconds
    assert {block: world.timed.count(block) > 1 for block in world.timed} == {64: 0, 128: 1, 256: 1, 512: 0}


@pytest.mark.parametrize("fault", ["triples", "misses the last"])
def test_a_faster_wrong_result_does_not_count(world, fault, monkeypatch):
    """The second fault leaves, in the element that it misses, the right value from the candidate before it."""
    # A GPU's allocator hands back the block that was just freed. A CPU's does so only most of the time.
    block = torch.zeros(64, 8, device=world.facts.device)
    monkeypatch.setattr("trinorm.runtime.internals.allocator", lambda like, device: lambda: block)
    ranking = rank(world, [Config(128), Config(256, fault)], Config(128))
    assert ranking.winner == Config(128)
    assert list(ranking.wrong) == [Config(256, fault)]


def test_a_candidate_that_cannot_be_built_is_skipped(world):
    ranking = rank(world, [Config(128), Config(256, "unbuildable"), Config(512)], Config(128))
    assert ranking.winner == Config(512)
    assert ranking.skipped == {Config(256, "unbuildable"): "double_kernel cannot be built"}


def test_a_wrong_incumbent_loses_to_a_slower_candidate(world):
    assert rank(world, [Config(256, "triples"), Config(64)], Config(256, "triples")).winner == Config(64)


@pytest.mark.parametrize(
    ("incumbent", "challenger", "winner"),
    [
        ([100], [99.5], 128),
        ([3], [2.9], 128),
        ([100], [95, 95, 101, 95], 128),
        ([100], [50, 103, 103, 103], 128),
        ([100], [98], 256),
    ],
    ids=["within noise", "within the clock's step", "not in every round", "a lucky first timing", "clearly"],
)
def test_the_incumbent_stays_unless_it_loses_by_more_than_noise(world, incumbent, challenger, winner):
    world.microseconds = {128: itertools.cycle(incumbent).__next__, 256: itertools.cycle(challenger).__next__}
    assert rank(world, [Config(128), Config(256)], Config(128)).winner == Config(winner)


@pytest.mark.gpu
def test_the_real_timer_leaves_the_random_state_alone(device):
    from trinorm.runtime.device import device_facts

    before = torch.cuda.get_rng_state()
    configs = [*RIGHT, Config(256, "triples"), Config(48)]
    ranking = search(trial(device_facts(device)), configs, Config(128))
    assert (list(ranking.microseconds), list(ranking.wrong), list(ranking.skipped)) == (
        RIGHT,
        configs[4:5],
        configs[5:],
    )
    assert torch.equal(torch.cuda.get_rng_state(), before)
