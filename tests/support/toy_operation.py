"""A small tunable operation with a real kernel, and a clock that the tuning tests set."""

import dataclasses
import functools
import json
from dataclasses import dataclass

import pytest
import torch
import triton
import triton.language as tl

from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.launch import Launch, recording
from trinorm.runtime.plans import PlanCache
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning import search, settings, storage, store
from trinorm.tuning.table import Gpu, fields_of
from trinorm.tuning.tunable import Trial, Tunable, scratch

BUCKETS = (4, 16, 64)
HEURISTIC_BLOCK = 128


@triton.jit
def double_kernel(X, Y, count, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(Y + offsets, tl.load(X + offsets, inside).to(tl.float32) * FACTOR, inside)


@dataclass(frozen=True)
class Key:
    rows: int
    width: int = 8
    dtype: str = "float32"


@dataclass(frozen=True)
class Config:
    block: int
    fault: str = "none"


def plan(count, config, facts):
    if config.fault == "unbuildable":
        raise KernelUnavailable("double_kernel cannot be built")
    count -= config.fault == "misses the last"
    factor = 3 if config.fault == "triples" else 2
    return Launch(double_kernel, [ceil_div(count, config.block)], facts, count=count, BLOCK=config.block, FACTOR=factor)


def trial(key, facts):
    x = scratch(key.rows, key.width, dtype=getattr(torch, key.dtype), device=facts.device, seed=0)
    y = torch.empty_like(x)

    def prepare(config):
        launch = plan(x.numel(), config, facts)

        def run():
            launch(x, y)
            return [y]

        return run

    return Trial(prepare, lambda: [2 * x.float()], 1e-6)


def keys(widths, dtype):
    name = str(dtype or torch.float32).removeprefix("torch.")
    return [Key(rows, width, name) for width in widths or [8] for rows in BUCKETS]


DOUBLE = Tunable(
    name="toy.double",
    backend="triton",
    key_type=Key,
    config_type=Config,
    heuristic=lambda key, facts: Config(HEURISTIC_BLOCK),
    candidates=lambda key, facts: [Config(block) for block in (64, 128, 256, 512) if block <= facts.shared_memory],
    trial=trial,
    buckets=lambda key: [dataclasses.replace(key, rows=rows) for rows in BUCKETS],
    keys=keys,
)

_plans = PlanCache()


def double_in_place(x, facts):
    """Doubles `x`, planned as the real operations are. Returns the block size that served."""
    launch = _plans.get((x.shape, facts))
    if launch is None:
        key = Key(next(rows for rows in BUCKETS if rows >= len(x)), x.shape[1])
        launch = _plans.keep((x.shape, facts), plan(x.numel(), DOUBLE.config(key, facts), facts))
    launch(x, x)
    return launch.settings["BLOCK"]


def offering(*configs, **changes):
    return dataclasses.replace(DOUBLE, candidates=lambda key, facts: configs, **changes)


def card(name="Card", arch="sm_90", sm_count=132, memory=80 << 30, bandwidth=3352, shared_memory=232448):
    return DeviceFacts(torch.device("cpu"), name, arch, sm_count, shared_memory, memory, bandwidth)


def document(facts, blocks):
    """A table's JSON, from block sizes by rows."""
    entries = [{"key": fields_of(Key(rows)), "config": fields_of(Config(block))} for rows, block in blocks.items()]
    return {"format": 1, "gpu": fields_of(Gpu.of(facts)), "triton": "3.6.0", "kernels": {DOUBLE.name: entries}}


def write_table(folder, facts, blocks):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / Gpu.of(facts).file_name
    path.write_text(json.dumps(document(facts, blocks), indent=2))
    return path


def stored_blocks(folder, facts):
    entries = json.loads((folder / Gpu.of(facts).file_name).read_bytes())["kernels"][DOUBLE.name]
    return {entry["key"]["rows"]: entry["config"]["block"] for entry in entries}


class World:
    """Empty user's and shipped folders, a GPU to tune for, and a clock that reads its times from `microseconds`."""

    def __init__(self, tmp_path, monkeypatch, device):
        self.user, self.shipped = tmp_path / "user", tmp_path / "shipped"
        self.facts = device_facts(device) if device.type == "cuda" else card()
        self.microseconds = {64: 40, 128: 30, 256: 20, 512: 25}
        self.timed = []
        self.new_process = functools.partial(_forget_everything, monkeypatch)
        monkeypatch.setenv("TRINORM_CACHE_DIR", str(self.user))
        monkeypatch.setattr(storage, "SHIPPED_FOLDER", self.shipped)
        monkeypatch.setattr(search, "gpu_time", self._time)
        self.new_process()

    def _time(self, run, **options):
        with recording(run=False) as records:
            run()
        block = records[0][0].settings["BLOCK"]
        self.timed.append(block)
        reading = self.microseconds[block]
        return reading() if callable(reading) else reading


def _forget_everything(monkeypatch):
    monkeypatch.setattr(settings, "_warned", set())
    store.forget_tables()


@pytest.fixture
def world(tmp_path, monkeypatch, device):
    yield World(tmp_path, monkeypatch, device)
    store.forget_tables()
