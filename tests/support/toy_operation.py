"""A small tunable operation with a real kernel, and a clock that the tuning tests set."""

import functools
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.operation import Case, Cases, Operation, blank
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.plan.record import Plan, Shape
from trinorm.runtime.plan.route import route
from trinorm.runtime.sizes import ceil_div
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning import search, settings, storage, store
from trinorm.tuning.buckets import Bucket
from trinorm.tuning.table import Gpu, fields_of
from trinorm.tuning.tunable import Tunable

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


class Options(NamedTuple):
    out_dtype: torch.dtype


def candidates(key, facts):
    return [Config(block) for block in (HEURISTIC_BLOCK, 64, 256, 512) if block <= facts.shared_memory]


TUNABLE = Tunable("toy.double", Key, candidates)


def forward(plan, given, results, options):
    plan.require(plan.backend == "triton", "it has no kernel for this operation")
    x, rows = given["x"], next(rows for rows in BUCKETS if rows >= len(given["x"]))
    config = store.configure(plan, TUNABLE, Key(rows, x.shape[1], str(x.dtype).removeprefix("torch.")))
    if config.fault == "unbuildable":
        raise KernelUnavailable("double_kernel cannot be built")
    count, factor = x.numel() - (config.fault == "misses the last"), 3 if config.fault == "triples" else 2
    grid = [ceil_div(count, config.block)]
    plan.launch(double_kernel, grid, x, results["y"], count=count, BLOCK=config.block, FACTOR=factor)


def backward(plan, given, results, options):
    plan.require(False, "it has no kernel for this pass")


def cases(widths, dtype):
    dtype = dtype or torch.float32
    return [Case({"x": blank((rows, width), dtype)}, Options(dtype)) for width in widths or [8] for rows in BUCKETS]


DOUBLE = Operation(
    name="toy",
    inputs=("x",),
    options=Options,
    check=None,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, options.out_dtype)},
    reference=lambda inputs, options: {"y": 2 * inputs["x"].to(options.out_dtype)},
    planners=__name__,
    cases=Cases(None, cases, lambda given, options: cases([given["x"].shape[1]], given["x"].dtype)),
    overwrites={"y": "x"},
)


def routed(x, facts, operation=DOUBLE):
    call = operation.forward_call({"x": x}, Options(x.dtype), inplace=True)
    cases = operation.cases.like(call.given, call.options)
    return route(call, facts, lambda: [RandomPass(operation, case, False) for case in cases])


def double_in_place(x, facts, operation=DOUBLE):
    """Doubles `x` as if it were on this card. Returns the block size that served, or None for the reference."""
    with recording() as records:
        passes.run_cached((operation, facts), [x], lambda: routed(x, facts, operation))
    return next((launch.settings["BLOCK"] for launch, tensors in records if tensors[0] is x), None)


def planned(rows, facts, config=None):
    call = DOUBLE.forward_call({"x": blank((rows, 8), torch.float32)}, Options(torch.float32))
    return Plan(call, "triton", facts, config and {(TUNABLE, Key(bucket)): config for bucket in BUCKETS})


def configured(key, facts):
    """What look-up gives, with nothing to tune on."""
    return store.configure(SimpleNamespace(configs={}, facts=facts, similar=None), TUNABLE, key)


def trial(facts):
    return Bucket(TUNABLE, Key(64), RandomPass(DOUBLE, cases(None, None)[-1], False), "triton").trial(facts)


def offer(monkeypatch, *configs):
    monkeypatch.setitem(globals(), "TUNABLE", Tunable("toy.double", Key, lambda key, facts: configs))


def card(name="Card", arch="sm_90", sm_count=132, memory=80 << 30, bandwidth=3352, shared_memory=232448):
    return DeviceFacts(torch.device("cpu"), name, arch, sm_count, shared_memory, memory, bandwidth)


def document(facts, blocks):
    """A table's JSON, from block sizes by rows."""
    entries = [{"key": fields_of(Key(rows)), "config": fields_of(Config(block))} for rows, block in blocks.items()]
    return {"format": 1, "gpu": fields_of(Gpu.of(facts)), "triton": "3.6.0", "kernels": {TUNABLE.name: entries}}


def write_table(folder, facts, blocks):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / Gpu.of(facts).file_name
    path.write_text(json.dumps(document(facts, blocks), indent=2))
    return path


def stored_blocks(folder, facts):
    entries = json.loads((folder / Gpu.of(facts).file_name).read_bytes())["kernels"][TUNABLE.name]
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
        monkeypatch.setattr(search, "queued_time", self._time)
        monkeypatch.setattr("trinorm.runtime.plan.route._warnings", {})
        self.new_process()

    def _time(self, run, **options):
        with recording() as records:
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
