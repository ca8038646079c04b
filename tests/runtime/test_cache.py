"""The one cache of plans."""

import gc
import tracemalloc

import torch
from support.triangles import make_case

import trinorm
from trinorm.runtime.plan import cache


def test_new_shapes_without_end_stay_within_the_bound(monkeypatch, device):
    monkeypatch.setattr(cache, "_MOST_KILOBYTES", 1000)
    monkeypatch.setattr("trinorm.runtime.plan.launch.Launch.__call__", lambda *_: None)
    _, weights, _ = make_case(device, 1, 8, 8)

    def train_on(lengths):
        for length in lengths:
            x = torch.zeros(length, length, 8, device=device, requires_grad=True)
            trinorm.triangle_multiply(x, weights).backward(x.detach())

    # On a GPU, these compile the kernels for both few and many rows.
    train_on([*range(1, 18), *range(58, 75)])
    tracemalloc.start()
    train_on(range(18, 58))
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1000_000


def test_a_full_cache_gives_up_only_its_oldest_entries(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KILOBYTES", 10)
    cache.forget_plans()
    for key, kilobytes in [("a", 3), ("b", 3), ("c", 3), ("c", 4), ("d", 5)]:
        cache.keep(key, key, kilobytes)
        assert key != "c" or cache.cached("a")
    assert list(map(cache.cached, "abcd")) == [None, None, "c", "d"]
