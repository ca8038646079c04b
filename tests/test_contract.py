"""What holds for every operation in the registry, on its own cases."""

import dataclasses
import gc
import weakref

import pytest
import torch
from support.accuracy import assert_as_accurate
from support.faults import refuse_to_build
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from trinorm.bench.limits import tf32
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import device_facts
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.plan.route import collecting_routes
from trinorm.runtime.torch.run import prepare
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.verify.random_pass import RandomPass, draw, evaluate, scratch, widened, worst_error
from trinorm.runtime.verify.timing import capturable_stream
from trinorm.tuning.buckets import plans_of

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


class Subject:
    """A case with its tensors drawn."""

    def __init__(self, operation, case):
        self.operation, self.case, self.inputs = operation, case, draw(operation, case, DEVICE)
        self.options = operation.settle(self.inputs, case.autocast, case.arguments)
        self.first, self.tied = operation.inputs[0], tie(operation)

    def call(self, *tensors, inplace=False):
        """The outputs, as a user's call gives them."""
        with torch.autocast(DEVICE.type, self.case.autocast, enabled=self.case.autocast is not None):
            return tuple(self.tied(tensors, self.case.arguments, inplace)[: len(self.operation.outputs)])

    def results(self, training=True, call=None, **changes):
        """By name: the outputs, and in training the gradients too."""
        call, training = call or self.call, training and has_gradients(self.operation)
        return evaluate(self.operation, self.inputs | changes, self.options, training, lambda given, _: call(*given))

    def fused(self, *arguments, **changes):
        with recording() as records:
            results = self.results(*arguments, **changes)
        assert records, "no kernel ran"
        return results

    def changed(self, change):
        return {name: change(tensor) for name, tensor in self.inputs.items() if tensor is not None}

    def assert_accurate(self, actual, training=True, **changes):
        """The accuracy rule: against float64, beside the reference in the call's own dtypes."""
        operation, inputs, options = self.operation, self.inputs | changes, self.options
        training = training and has_gradients(operation)
        with tf32(getattr(options, "arithmetic", None) == "tf32"):
            plain = evaluate(operation, inputs, options, training)
        exact = evaluate(operation, *widened(inputs, options, torch.float64), training)
        arithmetic = operand_dtype(options.arithmetic) if hasattr(options, "arithmetic") else None
        for name in exact:
            assert (actual[name].shape, actual[name].dtype) == (plain[name].shape, plain[name].dtype), name
            if name in operation.outputs:
                assert_as_accurate(actual[name], plain[name], exact[name], arithmetic=arithmetic, name=name)
        # A gradient may be a handful of numbers, or cancel, so each operation's own tests judge them more finely.
        wide = [each.float() for each in exact.values()]
        (index, error), (_, limit) = (worst_error([each[name] for name in exact], wide) for each in (actual, plain))
        assert error <= max(2 * limit, 2e-6), list(exact)[index]


def has_gradients(operation):
    return operation.trains or operation.composed is not None


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# A call of a whole denoiser or Pairformer layer takes the interpreter five seconds.
_SLOW = ("denoiser", "pairformer")
SUBJECTS = [pytest.param(each, marks=[pytest.mark.gpu] if each.name in _SLOW else []) for each in OPERATIONS]


@pytest.fixture(params=SUBJECTS, ids=lambda operation: operation.name)
def subject(request):
    """Each operation's first case."""
    torch.compiler.reset()
    return Subject(request.param, next(iter(request.param.cases.examples(ON_GPU))))


def those_with(quality):
    return pytest.mark.parametrize("subject", [*filter(quality, OPERATIONS)], ids=lambda each: each.name, indirect=True)


with_a_backward_pass, with_gradients = those_with(lambda operation: operation.trains), those_with(has_gradients)
with_operators = those_with(lambda operation: operation.has_operators)

CASES = [
    pytest.param((operation, case), training, id=f"{operation.name}-{index}-{'training' if training else 'inference'}")
    for operation in OPERATIONS
    for index, case in enumerate(operation.cases.examples(ON_GPU))
    for training in ((False, True) if has_gradients(operation) else (False,))
]


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("case, training", CASES)
def test_values_and_gradients_against_float64(case, training, backend, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    subject = Subject(*case)
    with collecting_routes() as routes:
        ours = subject.fused(training)
    passes = [RandomPass(*case, is_backward) for is_backward in (False, True)[: 1 + training]]
    if subject.operation.trains or not training:
        assert [route.backend for route in routes[-len(passes) :]] == [
            next(plans_of(each, device_facts(DEVICE))).backend if backend == "auto" else backend for each in passes
        ]
    subject.assert_accurate(ours, training)
    assert_same(subject.inputs, draw(*case, DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("case, training", [each for each in CASES if each.values[1]])
def test_every_run_gives_the_same_bits(case, training):
    """A race shows only now and then."""
    subject = Subject(*case)
    first = subject.fused(training)
    for _ in range(200):
        assert_same(subject.results(training), first)


def with_gaps(tensor):
    wide = tensor.new_zeros([size + 1 for size in tensor.shape[:-1]] + [2 * tensor.shape[-1] + 1])
    return wide[(*[slice(1, None)] * (tensor.dim() - 1), slice(1, None, 2))].copy_(tensor)


def reversed_in_memory(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("layout", [with_gaps, reversed_in_memory, misaligned])
def test_any_strides_after_a_contiguous_call(subject, layout):
    subject.results(False)
    subject.assert_accurate(subject.fused(**subject.changed(layout)))


@those_with(lambda operation: True)
def test_the_lazy_negative_bit(subject):
    negated = subject.changed(lambda tensor: torch._neg_view(-tensor) if tensor.is_floating_point() else tensor)
    assert_same(subject.fused(**negated), subject.results())


@with_a_backward_pass
def test_nothing_is_assumed_about_a_saved_tensors_layout(subject):
    with torch.autograd.graph.saved_tensors_hooks(reversed_in_memory, lambda tensor: tensor):
        results = subject.fused()
    subject.assert_accurate(results)


@pytest.mark.parametrize("part", [0, 1], ids=["at its start", "past its start"])
@with_a_backward_pass
def test_a_gradient_of_zeros_that_has_no_memory(subject, part):
    leaf = subject.inputs[subject.first].requires_grad_()
    with recording() as records:
        y = subject.call(*subject.inputs.values())[0]
        forward_count = len(records)
        torch.sgn(torch.cat([y.detach()] * part + [y])).sum().backward()
    assert 0 < forward_count < len(records)
    assert not leaf.grad.any()


@with_a_backward_pass
def test_inputs_made_under_inference_mode_can_train_the_rest(subject):
    with torch.inference_mode():
        frozen = subject.inputs[subject.first].clone()
    name, trained = next((name, t) for name, t in reversed(subject.inputs.items()) if is_trainable(subject, name))
    y = subject.call(*(subject.inputs | {subject.first: frozen, name: trained.requires_grad_()}).values())[0]
    assert torch.autograd.grad(y.square().sum(), trained)[0].isfinite().all()


def is_trainable(subject, name):
    return subject.inputs[name] is not None and name not in subject.operation.constants


def test_nothing_is_kept_of_a_tensor_or_its_values(subject):
    subject.results(False)
    for tensor in subject.inputs.values():
        if tensor is not None and tensor.is_floating_point():
            tensor.data.mul_(0.5)
    subject.assert_accurate(subject.fused(False), False)
    references = [weakref.ref(tensor.untyped_storage()) for tensor in subject.inputs.values() if tensor is not None]
    subject.inputs = tensor = None
    gc.collect()
    assert not any(reference() for reference in references)


@with_a_backward_pass
def test_a_loss_that_outlives_its_backward_pass_holds_no_buffer(subject):
    subject.inputs[subject.first].requires_grad_()
    with recording() as records:
        loss = subject.call(*subject.inputs.values())[0].sum()
    storages = {tensor.untyped_storage() for _, tensors in records for tensor in tensors if tensor is not None}
    storages -= {tensor.untyped_storage() for tensor in subject.inputs.values() if tensor is not None}
    references = [weakref.ref(storage) for storage in storages]
    del records, storages
    loss.backward()
    gc.collect()
    assert references
    assert not any(reference() for reference in references)


@with_a_backward_pass
def test_an_input_that_is_overwritten_before_the_backward_pass_gets_the_remedy(subject):
    h = subject.inputs[subject.first].requires_grad_().clone()
    outputs = subject.call(*(subject.inputs | {subject.first: h}).values())
    # An add-norm reads its sum instead.
    for tensor in (h, *outputs[1:]):
        if tensor is not None:
            tensor += 1
    with pytest.raises(RuntimeError, match=r"overwritten before backward.*h = h \+ layer\(h\)"):
        outputs[0].sum().backward()


def test_a_run_gives_the_bits_of_single_calls(subject):
    operation, first = dataclasses.replace(subject.operation, changing=(subject.first,)), subject.inputs[subject.first]
    with prepare(operation, list(subject.inputs.values()), subject.options) as run:
        for step in range(1 + 2 * ON_GPU):
            given = {subject.first: first.roll(step + 1, -1)}
            assert_same(run(*given.values())[0], subject.fused(False, **given)[operation.outputs[0]])


@those_with(lambda operation: operation.overwrites)
def test_in_place_gives_the_same_bits(subject):
    expected, tensors = subject.fused(False), subject.inputs | subject.changed(torch.clone)
    options, target = subject.options, subject.operation.overwrites[subject.operation.outputs[0]]

    def in_place(*tensors):
        return subject.tied(tensors, options, True)[0]

    # Without operators, a compiler gets the reference.
    compiled = [torch.compile(in_place, fullgraph=True, backend="aot_eager")] * subject.operation.has_operators
    for call in (in_place, *compiled):
        given = tensors | {target: subject.inputs[target].clone()}
        call(*given.values())
        assert torch.equal(given[target], expected[subject.operation.outputs[0]])


@pytest.mark.parametrize("reentrant", [False, True])
@with_gradients
def test_activation_checkpointing(subject, reentrant):
    def gradient(call):
        leaf = subject.inputs[subject.first].detach().requires_grad_()
        y = call(leaf)
        y.backward(scratch(*y.shape, dtype=y.dtype, device=DEVICE, seed=1))
        # A reentrant checkpoint's first pass needs no gradient, so a composed operation takes other kernels for it.
        return leaf.grad, y if subject.operation.trains else None

    def call(leaf):
        return subject.call(*(subject.inputs | {subject.first: leaf}).values())[0]

    assert_same(gradient(lambda leaf: checkpoint(call, leaf, use_reentrant=reentrant)), gradient(call))


@with_a_backward_pass
def test_a_first_checkpointed_step_where_no_kernel_can_be_built(subject, monkeypatch):
    refuse_to_build(monkeypatch, lambda launch: True, "no C compiler")
    with pytest.warns(RuntimeWarning, match="no C compiler"):
        subject.assert_accurate(
            subject.results(call=lambda *given: checkpoint(subject.call, *given, use_reentrant=False))
        )


@with_a_backward_pass
def test_a_backward_kernel_that_cannot_be_built_gives_way(subject, monkeypatch):
    def call(*tensors):
        outputs = subject.call(*tensors)
        refuse_to_build(monkeypatch, lambda launch: True)
        return outputs

    with pytest.warns(RuntimeWarning, match="backward.*too little shared memory"):
        subject.assert_accurate(subject.fused(call=call))


@with_operators
def test_a_compiled_graph_gives_eagers_bits(subject):
    compiled = torch.compile(subject.call, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    # Where gradients come from plain torch operations, the compiler fuses those, and rounds them otherwise.
    is_composed = subject.operation.composed is not None
    assert_same(subject.fused(not is_composed, call=compiled), subject.results(not is_composed))
    if is_composed:
        subject.assert_accurate(subject.fused(call=compiled))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("mode", ["real", "symbolic", "jit"])
def test_a_trace_computes_on_new_inputs(subject, mode):
    present = subject.changed(torch.zeros_like)

    def call(*tensors):
        return subject.call(*(subject.inputs | dict(zip(present, tensors, strict=True))).values())[0]

    zeros = tuple(present.values())
    with pytest.MonkeyPatch.context() as patch:
        # No kernel has to run while the graph is made.
        patch.setattr("trinorm.runtime.plan.launch.Launch.__call__", lambda *_: None)
        graph = (
            torch.jit.trace(call, zeros, check_trace=False)
            if mode == "jit"
            else make_fx(call, tracing_mode=mode)(*zeros)
        )
    subject.assert_accurate(
        subject.results(False) | {subject.operation.outputs[0]: graph(*subject.changed(torch.clone).values())}, False
    )


def test_fake_tensors_have_the_real_dtypes_and_strides(subject):
    strided = subject.changed(reversed_in_memory)
    real = subject.fused(**strided)
    with FakeTensorMode() as mode, recording() as records:
        fake = subject.results(**{name: mode.from_tensor(tensor) for name, tensor in strided.items()})
    assert not records
    for name, tensor in real.items():
        assert (fake[name].shape, fake[name].dtype, fake[name].stride()) == (
            tensor.shape,
            tensor.dtype,
            tensor.stride(),
        )


@with_operators
def test_opcheck(subject, monkeypatch):
    if not ON_GPU:
        # It calls each operator a dozen times, which would take the interpreter minutes.
        monkeypatch.setenv("TRINORM_BACKEND", "torch")
    operation, tensors = subject.operation, subject.inputs | subject.changed(torch.clone)
    operators = torch.ops.trinorm_private if operation.is_private else torch.ops.trinorm
    if operation.overwrites:
        overwrite = getattr(operators, f"{operation.name}_overwrite").default
        torch.library.opcheck(overwrite, (*tensors.values(), *subject.options))
    leaves = [
        t.requires_grad_() if operation.trains and is_trainable(subject, n) else t for n, t in subject.inputs.items()
    ]
    forward = getattr(operators, f"{operation.name}_forward").default
    torch.library.opcheck(forward, (*leaves, *subject.options, operation.trains))


def test_a_subclass_keeps_its_type(subject):
    class Tagged(torch.Tensor):
        pass

    results = subject.results(False, **{subject.first: subject.inputs[subject.first].as_subclass(Tagged)})
    assert {type(result) for result in results.values()} == {Tagged}
    subject.assert_accurate({name: result.as_subclass(torch.Tensor) for name, result in results.items()}, False)


FAULTS = {
    "is a float|is float": lambda tensor: 1.0,
    "has layout": lambda tensor: tensor.to_sparse(),
    "has dtype": lambda tensor: tensor.to(torch.float8_e5m2),
    "is on meta": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize("cause", FAULTS)
@those_with(lambda operation: True)
def test_a_bad_tensor_is_named_before_any_launch(subject, cause):
    for name, bad in subject.changed(FAULTS[cause]).items():
        if (name, cause) != (subject.first, "is on meta"):
            with recording() as records, pytest.raises((TypeError, ValueError), match=f"^{name} ({cause})"):
                subject.call(*(subject.inputs | {name: bad}).values())
            assert not records


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values(subject):
    graph = torch.cuda.CUDAGraph()
    leaf = subject.inputs[subject.first].requires_grad_(subject.operation.trains)

    def step():
        y = subject.call(*subject.inputs.values())[0]
        return y.detach(), torch.autograd.grad(y, leaf, y.detach()) if leaf.requires_grad else ()

    with capturable_stream():
        step()
        with torch.cuda.graph(graph):
            captured = step()
        for _ in range(2):
            for tensor in subject.inputs.values():
                if tensor is not None:
                    tensor.data.copy_(tensor.data.flip(0, -1) if tensor.dim() > 1 else tensor.data.flip(0))
            graph.replay()
            assert_same(captured, step())
