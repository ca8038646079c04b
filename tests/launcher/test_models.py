"""Which models are patched, and what is said of them."""

import re

IN_ONE_PROCESS = """
import copy, gc, pickle, weakref
import trinorm
from models import *
from torch.utils.checkpoint import checkpoint
from trinorm.launcher import watch

calls, patch = [], watch.patch
watch.patch = lambda model, **options: calls.append(options) or patch(model, **options)

first = Model()
copies = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
with torch.inference_mode():
    results = [model() for model in (first, first, *copies)]
assert [is_patched(model) for model in (first, *copies)] == [[True] * 3] * 3
first.layers[0][:2](X)
assert calls == [{"precision": "bfloat16", "memory": "low", "verify": False}] * 3, calls
trinorm.unpatch(first)
torch.testing.assert_close(results, [first()] * 4)
assert not any(is_patched(first))

# A model that is used through another method is still patched as a whole, and so is a block that it gets later.
second = Model()
second.forward()
assert all(is_patched(second)) and len(calls) == 4
second.layers.append(nn.Sequential(nn.Identity(), nn.LayerNorm(8)))
second()
assert is_patched(second) == [True] * 4

own, beside = Model(), Model()
trinorm.patch(own, exclude="layers.0")
own()
nn.Sequential(own, beside)(X)
assert is_patched(own) == [False, True, True] and all(is_patched(beside))

recomputed = Model()
checkpoint(recomputed, X, use_reentrant=False).sum().backward()
assert all(is_patched(recomputed))

traced = Model()
expected = torch.func.vmap(traced)(X)
assert not any(is_patched(traced))
torch.testing.assert_close(traced(), expected)
assert all(is_patched(traced))

blocks = nn.Sequential(*Model().layers)
graph = torch.fx.symbolic_trace(blocks)
assert type(blocks[0][1]) is nn.LayerNorm
torch.testing.assert_close(graph(X), blocks(X))

scripted = nn.Sequential(*Model().layers)
for _ in range(2):
    torch.testing.assert_close(torch.jit.script(scripted)(X), scripted(X))

compiled = Model()
torch.compile(compiled, backend="eager", fullgraph=True)()
assert all(is_patched(compiled))

gone = weakref.ref(second.layers[0][1])
del second
gc.collect()
assert gone() is None
"""

FALLING_BACK = """
import trinorm
from models import *

model = nn.Sequential(Model(), nn.GroupNorm(1, 8))
report = trinorm.patch(twin := nn.Sequential(Model(), nn.GroupNorm(1, 8)))
# The launcher sees no call of the twin.
for part in twin.modules():
    trinorm.launcher.first_calls.settle(part)
for each in (model, twin):
    each(X)
    each[0].layers[0][1].eps = 0.1
    each(X), each(X)
print(report.summary())
"""

FAILING = """
import warnings
from models import *
from trinorm.launcher import watch

warnings.simplefilter("error")
patch = watch.patch
watch.patch = lambda model, **options: patch(model) and 1 / 0
model = Model()
print(model().shape, model().shape, is_patched(model))
"""

WITH_A_WRONG_KERNEL = """
import sys, warnings
from models import *
from trinorm.patch.layers import norm

warnings.simplefilter("error")
model, right = Model(), norm.layer_norm
expected, state = X, torch.get_rng_state()
for linear, layer in model.layers:
    expected = torch.layer_norm(expected @ linear.weight.T + linear.bias, [8]).tanh()
is_wrong = model.layers[1][1].weight
norm.layer_norm = lambda x, shape, weight, *a, **k: right(x, shape, weight, *a, **k) * (1 + 0.01 * (weight is is_wrong))
print(torch.allclose(model(), expected, atol=1e-5) and torch.equal(state, torch.get_rng_state()))
sys.exit(3)
"""

WITH_CHILDREN = """
import multiprocessing, os, subprocess, sys
from models import *

def work(model=None):
    model = model or Model()
    # With more rows it would start OpenMP's threads itself, even without the launcher.
    y = model(X[:1]) + model(X[:1])
    assert all(is_patched(model))
    if multiprocessing.parent_process():
        (y.sum() + torch.ones(1 << 20).sum()).backward()

if __name__ == "__main__":
    work(inherited := Model())
    for method, target, given in [
        ("fork", work, ()),
        ("fork", work, (inherited,)),
        ("spawn", work, ()),
        ("fork", lambda: work() or os._exit(0), ()),
    ]:
        (child := multiprocessing.get_context(method).Process(target=target, args=given)).start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0
    # As Lightning does, this leaves a rank running. It ends once this process has begun to.
    program = "import job, sys; job.work(); print(flush=True); sys.stdin.read()"
    rank = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    rank.stdout.readline()
    rank.stdin.close()
"""


def test_each_model_is_patched_once_when_it_is_first_called(launch):
    _, errors = launch("--precision", "bfloat16", "--memory", "low", launch.write("job.py", IN_ONE_PROCESS))
    assert re.search(r"(layer_norm|LayerNorm) \(\d+ calls\)", errors)
    assert "unpatched" not in errors


def test_the_closing_lines_are_the_summary_of_patch(launch):
    launch.environment["TRINORM_BACKEND"] = "torch"
    output, errors = launch(launch.write("job.py", FALLING_BACK))
    fused, on_torch, without_kernels, *others = launch.closing_lines(errors)
    assert without_kernels == "Without kernels: norm: TRINORM_BACKEND is torch"
    assert [fused, on_torch, *others] == output.splitlines()
    assert on_torch == "Ran on torch: layer_norm (7 calls): TRINORM_BACKEND is torch"
    assert fused == "Ran fused: nothing"
    assert others[0].startswith("Fell back: LayerNorm (2 calls): its forward runs layer_norm with")
    assert others[1].startswith("Skipped: GroupNorm (1 module): ")


def test_verify_ends_with_a_table_and_leaves_the_job_as_it_was(launch):
    launch.environment["TRINORM_BACKEND"] = "torch"
    output, errors = launch("--verify", launch.write("job.py", WITH_A_WRONG_KERNEL), status=3)
    assert output == "True\n"
    heading, row, beyond = launch.closing_lines(errors)[-3:]
    assert heading.startswith("Within its limit") and re.fullmatch(r"layer_norm +2 +\S+e-0[78] +\S+ +layers.\d.1", row)
    assert beyond.startswith("Beyond its limit: layer_norm at layers.1.1: its overall error is 1.0e-02")


def test_if_patching_fails_the_job_runs_unpatched_with_one_warning(launch):
    output, errors = launch(launch.write("job.py", FAILING))
    assert output == "torch.Size([2, 8]) torch.Size([2, 8]) [False, False, False]\n"
    assert errors.count("could not patch Model, which runs unpatched. ZeroDivisionError: division by zero") == 1
    assert launch.closing_lines(errors) == [
        "Ran fused: nothing",
        "Ran unpatched: Model (1 model): ZeroDivisionError: division by zero",
    ]


def test_child_processes_are_patched_and_each_call_is_counted_once_in_one_summary(launch):
    # In a fork, OpenMP hangs if the parent had its threads, and beside a GPU autograd refuses if the parent ran it.
    launch.environment["OMP_NUM_THREADS"] = "2"
    _, errors = launch(launch.write("job.py", WITH_CHILDREN))
    fused, fell_back, lost = launch.closing_lines(errors)
    processes, calls, norms = 5, 2, 3
    assert fused == "Ran fused: nothing"
    assert fell_back.startswith(f"Fell back: LayerNorm ({processes * calls * norms} calls): it needs a GPU")
    assert lost.startswith("Not counted: 1 of the processes")
