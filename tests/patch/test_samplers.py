"""The folding models' denoisers, and Boltz's loop, against the real code."""

import gc
import inspect
import textwrap
import weakref
from unittest import mock

import pytest
import torch
from support.folding import load
from support.patching import with_patched_copy
from support.sampling import (
    boltz_arguments,
    boltz_class,
    boltz_sampler,
    openfold3_arguments,
    openfold3_sampler,
    protenix_arguments,
    protenix_sampler,
    seeded,
)

import trinorm
from trinorm.patch.layers import denoiser
from trinorm.patch.layers.sampling import sampling
from trinorm.patch.summary import FELL_BACK
from trinorm.runtime.plan.launch import recording

PEPTIDE = [4, 7, 1, 5, 2]


class Pair:
    """A sampler, and its patched copy."""

    def __init__(self, own, method="sample"):
        self.method = method
        self.own, (self.patched, self.report) = own, with_patched_copy(own)

    def agree(self, arguments, prepared=1, **more):
        """Returns the samples in each preparation."""
        sizes, prepare = [], denoiser.prepare_denoiser

        def noting(x, *args, **kwargs):
            # A proof's tensors are of a subclass.
            sizes.extend(x.shape[1:2] if type(x) is torch.Tensor else ())
            return prepare(x, *args, **kwargs)

        expected = seeded(getattr(self.own, self.method), arguments, **more)
        with mock.patch.object(denoiser, "prepare_denoiser", noting):
            actual = seeded(getattr(self.patched, self.method), arguments, **more)
        assert (actual[0] - expected[0]).norm() <= 2e-4 * expected[0].norm()
        assert torch.equal(actual[1], expected[1])
        assert len(sizes) == prepared, self.report.summary()
        return sizes

    def reasons(self, name=""):
        return " ".join(why for outcome, why in self.report._calls.get(name, ()) if outcome == FELL_BACK)


@pytest.fixture
def samplers(device):
    return Pair(boltz_sampler(device))


@pytest.fixture
def arguments(device):
    return boltz_arguments(device, PEPTIDE)


def test_the_kernels_give_the_models_coordinates(device, monkeypatch):
    samplers, arguments = Pair(boltz_sampler(device, layers=1)), boltz_arguments(device, [4, 7, 1], layers=1)
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    with recording() as records:
        samplers.agree(arguments, num_sampling_steps=2)
    names = [launch.name for launch, _ in records]
    assert [names.count(f"{name}_kernel") for name in ("pair_bias", "windows", "reverse_step")] == [3, 4, 3]
    assert samplers.report.fused[""] == 1 and samplers.report.fused["score_model"] == 2


@pytest.mark.parametrize("samples, most, size", [(3, None, 3), (7, 5, 4), (25, 5, 5), (5, 1, 5)])
def test_samples_run_in_groups(samplers, arguments, samples, most, size):
    assert samplers.agree(arguments, multiplicity=samples, max_parallel_samples=most) == [size]
    assert not samplers.reasons()


@pytest.mark.parametrize("atoms", [[1], [6], [5, 4], [1] * 17], ids=["an ion", "one token", "two tokens", "a ligand"])
def test_small_inputs(samplers, device, atoms):
    samplers.agree(boltz_arguments(device, atoms))
    assert ("too few atoms" in samplers.reasons()) == (atoms == [1])


def test_a_padded_batch_of_two(samplers, device):
    """Its loop takes one structure only, so another calls its denoiser. Some windows have no real atom."""
    arguments = boltz_arguments(device, [*PEPTIDE, 9], [3, 2])
    del arguments["atom_mask"], arguments["steering_args"]
    x, times = torch.randn(4, 32, 3, device=device), torch.tensor([0.5, 0.5, -1, -1], device=device)
    with torch.no_grad(), sampling() as run:
        actual = samplers.patched.score_model(r_noisy=x, times=times, multiplicity=2, **arguments)
        assert run.prepared
        expected = samplers.own.score_model(r_noisy=x, times=times, multiplicity=2, **arguments)
    is_real = arguments["feats"]["atom_pad_mask"].repeat_interleave(2, 0) != 0
    torch.testing.assert_close(actual[is_real], expected[is_real], rtol=1e-3, atol=1e-3)
    # Beside Boltz's -1e6, a padded window's logits keep four bits after the point.
    torch.testing.assert_close(actual, expected, rtol=0.1, atol=0.1)


def test_with_a_constraint_its_own_loop_runs_around_one_prepared_run(samplers, arguments, device):
    contact = {"pair_index": [[[0], [12]]], "union_index": [[0]], "negation_mask": [[True]], "thresholds": [[3.0]]}
    free = seeded(samplers.own.sample, arguments, multiplicity=3, max_parallel_samples=2)[0]
    arguments["feats"] |= {f"contact_{name}": torch.tensor(each, device=device) for name, each in contact.items()}
    assert samplers.agree(arguments, multiplicity=3, max_parallel_samples=2) == [2]
    assert "constraint" in samplers.reasons()
    assert not torch.allclose(free, seeded(samplers.patched.sample, arguments, multiplicity=3)[0], atol=1e-2)


@pytest.mark.parametrize("cause", ["potentials", "forced template"])
def test_other_steering_keeps_its_own_loop_too(samplers, arguments, device, monkeypatch, cause):
    """The potentials themselves would need a whole featurizer."""
    monkeypatch.setattr("boltz.model.modules.diffusionv2.get_potentials", lambda *args, **kwargs: [])
    if cause == "potentials":
        arguments["steering_args"] |= {"fk_steering": True, "num_particles": 3, "fk_resampling_interval": 1}
        arguments["steering_args"] |= {"fk_lambda": 4.0, "physical_guidance_update": True}
    else:
        arguments["feats"]["template_force"] = torch.ones(1, 1, dtype=torch.bool, device=device)
    samplers.agree(arguments)
    assert cause in samplers.reasons()


def test_new_weights_and_features_count_and_nothing_outlives_a_run(samplers, arguments):
    samplers.agree(arguments)
    for own, patched in zip(samplers.own.parameters(), samplers.patched.parameters(), strict=True):
        patched.data.copy_(own.data.mul_(0.9))
    arguments["diffusion_conditioning"]["q"].mul_(2)
    gc.disable()  # it may come much later
    try:
        samplers.agree(arguments)
        held = [weakref.ref(each) for each in (arguments["s_trunk"], arguments.pop("diffusion_conditioning")["q"])]
        arguments.clear()
        assert all(each() is None for each in held)
    finally:
        gc.enable()


def test_a_hook_inside_the_denoiser_runs_in_every_step(samplers, arguments):
    for sampler in (samplers.own, samplers.patched):
        sampler.score_model.token_transformer.layers[1].register_forward_hook(lambda module, args, y: 2 * y)
    samplers.agree(arguments, prepared=0)
    assert "hooked" in samplers.reasons("score_model")


# From a later layer's attention and the conditioning. With each, how often a run of two steps prepares.
CHANGES = {
    "nothing": (lambda part, given: None, 1),
    "a feature's values": (lambda part, given: given["q"].neg_(), 2),
    "a feature": (lambda part, given: given.update(q=-given["q"]), 2),
    "a weight's values": (lambda part, given: part.proj_o.weight.data[3].neg_(), 2),
    "a weight's strides": (lambda part, given: setattr(part.proj_o.weight, "data", part.proj_o.weight.data.T), 2),
    "a weight": (lambda part, given: setattr(part.proj_o, "weight", part.proj_v.weight), 2),
    "a hook": (lambda part, given: part.register_forward_hook(lambda module, args, y: -y), 1),
}


def test_what_changes_between_steps_counts(samplers, device):
    def after_a_step(module, args, kwargs, y):
        module.steps = getattr(module, "steps", 0) + 1
        change(module.token_transformer.layers[1].pair_bias_attn, kwargs["diffusion_conditioning"])

    with torch.inference_mode():
        arguments = boltz_arguments(device, PEPTIDE)
    for sampler in (samplers.own, samplers.patched):
        sampler.score_model.register_forward_hook(after_a_step, with_kwargs=True)
    for change, prepared in CHANGES.values():  # noqa: B007
        samplers.agree(arguments, prepared, num_sampling_steps=2)


def test_a_later_layer_that_is_changed_after_the_first_step_keeps_its_forward(samplers, arguments):
    for sampler in (samplers.own, samplers.patched):
        norm = sampler.score_model.token_transformer.layers[1].adaln.a_norm
        sampler.score_model.register_forward_hook(lambda *_, norm=norm: setattr(norm, "eps", 1.0))
    samplers.agree(arguments)
    samplers.agree(arguments, prepared=0)


def test_boltz_community(community, device):
    community("modules.diffusionv2")
    samplers = Pair(boltz_sampler(device))
    assert "_inference_cache" in inspect.signature(samplers.own.score_model.forward).parameters
    samplers.agree(boltz_arguments(device, PEPTIDE), multiplicity=2)
    assert not samplers.reasons()
    samplers.agree(boltz_arguments(device, PEPTIDE, [4, 7, 1, 3]), multiplicity=2)


def test_an_excluded_layer_keeps_its_forward(samplers, arguments):
    samplers.report = trinorm.patch(samplers.patched, exclude="*.token_transformer.layers.1")
    samplers.agree(arguments, prepared=0)


def test_groups_shrink_when_memory_runs_out(samplers, arguments, monkeypatch):
    prepare, room = denoiser.prepare_denoiser, [2]

    def limited(x, *args, **kwargs):
        if type(x) is torch.Tensor and x.shape[1] > room[0]:
            raise torch.OutOfMemoryError("out of memory")
        return prepare(x, *args, **kwargs)

    monkeypatch.setattr(denoiser, "prepare_denoiser", limited)
    assert samplers.agree(arguments, prepared=2, multiplicity=3) == [3, 2]
    room[0] = 0
    samplers.agree(arguments, prepared=3, multiplicity=3)
    assert "does not fit" in samplers.reasons("score_model")
    room[0] = 3
    samplers.agree(arguments, multiplicity=3)


@pytest.mark.parametrize("as_its_command", [False, True])
def test_protenix_prepares_once_for_all_its_chunks_of_samples(device, as_its_command):
    samplers, arguments = Pair(protenix_sampler(device), "sample_diffusion"), protenix_arguments(device, PEPTIDE * 2)
    flags = {"inplace_safe": True, "enable_efficient_fusion": True, "attn_chunk_size": 4} if as_its_command else {}
    assert samplers.agree(arguments, N_sample=3, diffusion_chunk_size=2, **flags) == [2]


def test_boltzgen_with_its_checkpoints_and_the_tokens_that_it_returns(apart, device):
    own = boltz_sampler(device, load("boltzgen.model.modules.diffusion").AtomDiffusion, activation_checkpointing=True)
    samplers, arguments, tokens = Pair(own), boltz_arguments(device, PEPTIDE), []
    del arguments["steering_args"]
    for sampler in (samplers.own, samplers.patched):
        sampler.score_model.register_forward_hook(lambda module, args, result: tokens.append(result["token_a"]))
    samplers.agree(arguments, multiplicity=2, num_sampling_steps=3)
    torch.testing.assert_close(tokens[3:], tokens[:3], rtol=1e-3, atol=1e-3)
    assert not samplers.reasons()


@pytest.fixture
def openfold3(device):
    return Pair(openfold3_sampler(device), "__call__")


@pytest.mark.parametrize("structures", [[PEPTIDE * 2], [[*PEPTIDE, 9], [3, 2]]], ids=["a peptide", "a padded batch"])
def test_openfold3_prepares_once(openfold3, device, structures):
    assert openfold3.agree(openfold3_arguments(device, *structures)) == [3]


def test_the_kernels_give_each_sample_of_a_lone_atom(openfold3, device, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    openfold3.agree(openfold3_arguments(device, [1]), noise_schedule=torch.tensor([0.5, 0], device=device))
    assert openfold3.report.fused["diffusion_module"] == 1


def test_a_denoiser_with_adapters_prepares_once(openfold3, device):
    peft = load("peft")
    config = peft.LoraConfig(r=2, target_modules=["linear_v", "linear_l"], init_lora_weights=False)
    for sampler in (openfold3.own, openfold3.patched):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, sampler).eval()
    openfold3.agree(openfold3_arguments(device, PEPTIDE * 2))


def test_openfold3s_cyclic_peptide_and_features_that_disagree(openfold3, device):
    arguments = openfold3_arguments(device, PEPTIDE * 2)
    linear = seeded(openfold3.patched, arguments)[0]
    arguments["batch"]["cyclic_mask"][..., :4] = True
    openfold3.agree(arguments)
    assert (seeded(openfold3.patched, arguments)[0] - linear).norm() > 1e-3 * linear.norm()
    arguments["batch"]["atom_to_token_index"] = arguments["batch"]["atom_to_token_index"].flip(-1)
    openfold3.agree(arguments, prepared=0)
    assert "do not agree" in openfold3.reasons("diffusion_module")


@pytest.mark.parametrize(
    "part, old, new",
    [
        ("", "self.layer_norm_a(ai)", "self.layer_norm_a(ai).clamp(max=65504)"),
        ("diffusion_conditioning", "return si, zij", "return si, zij + t * zij * zij"),
    ],
    ids=["a clamp that its indices may have", "pairs that follow the noise level"],
)
def test_a_denoiser_that_only_looks_like_openfold3s_stays(device, part, old, new):
    changed = (own := openfold3_sampler(device)).diffusion_module.get_submodule(part)
    changed.__class__ = edited(type(changed), "forward", old, new)
    samplers = Pair(own, "__call__")
    samplers.agree(openfold3_arguments(device, PEPTIDE * 2), prepared=0)
    assert ("differs" if part else "runs clamp") in samplers.reasons("diffusion_module")


def edited(cls, method, old, new):
    source, namespace = textwrap.dedent(inspect.getsource(getattr(cls, method))), {}
    assert old in source
    exec(source.replace(old, new), vars(inspect.getmodule(cls)), namespace)
    return type(cls.__name__, (cls,), namespace)


@pytest.mark.parametrize(
    "old, new",
    [
        ("atom_coords = atom_coords_next", "atom_coords = atom_coords_next.clamp(-1e5, 1e5)"),
        ("t_hat = sigma_tm * (1 + gamma)", "t_hat = sigma_tm * (1 + gamma * (step_idx != 4))"),
        ("token_repr = None", "token_repr = None; torch.randn(1)"),
        ("token_repr = None", "token_repr = None; network_condition_kwargs['s_trunk'].mul_(1)"),
    ],
    ids=["a clamp", "one late step", "a draw", "a feature"],
)
def test_a_loop_that_only_looks_like_boltzs_stays(device, arguments, old, new):
    cls = edited(boltz_class(), "sample", old, new)
    samplers = Pair(boltz_sampler(device, cls))
    samplers.agree(arguments, num_sampling_steps=8)
    assert samplers.reasons()


@pytest.mark.parametrize(
    "old, new",
    [
        ("a = self.a_norm(a)", "a = self.a_norm(a).clamp(max=50)"),
        ("a = a + self.s_to_a_linear(s)", "a = a - self.s_to_a_linear(s)"),
        ("a = self.a_norm(a)", "a = self.a_norm(a) * feats.get('damping', 1)"),
    ],
    ids=["a clamp", "a sign", "a feature"],
)
def test_a_denoiser_that_only_looks_like_boltzs_stays(device, arguments, old, new):
    own = boltz_sampler(device)
    own.score_model.__class__ = edited(type(own.score_model), "forward", old, new)
    arguments["feats"]["damping"] = 0.5
    Pair(own).agree(arguments, prepared=0)


@pytest.mark.gpu
def test_the_same_seed_gives_the_same_bits_whatever_free_memory_holds(samplers, arguments, device):
    first = seeded(samplers.patched.sample, arguments, multiplicity=3)[0]
    litter = [torch.full((size,), torch.nan, device=device) for size in [1 << 10] * 999 + [1 << 17] * 99 + [1 << 24]]
    del litter
    assert torch.equal(first, seeded(samplers.patched.sample, arguments, multiplicity=3)[0])


@pytest.mark.gpu
def test_hundreds_of_lengths_leave_nothing_behind(samplers, device):
    def predict(tokens):
        arguments = boltz_arguments(device, [4] * tokens)
        expected, actual = (seeded(each.sample, arguments)[0] for each in (samplers.own, samplers.patched))
        assert (actual - expected).norm() <= 2e-4 * expected.norm()

    predict(5)
    gc.collect()  # or earlier tests' tensors could be freed meanwhile
    held = torch.cuda.memory_allocated()
    for tokens in range(6, 206):
        predict(tokens)
    assert torch.cuda.memory_allocated() == held and samplers.report.fused["score_model"] == 3 * 201


@pytest.mark.gpu
def test_an_input_that_does_not_fit_and_then_one_that_does(samplers, arguments, device):
    large = boltz_arguments(device, [500] * 8)
    expected = seeded(samplers.patched.sample, large, multiplicity=64)[0]
    total = torch.cuda.get_device_properties(device).total_memory

    def within(megabytes):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + megabytes * 2**20) / total)
        return seeded(samplers.patched.sample, large, multiplicity=64)[0]

    try:
        with mock.patch.object(denoiser, "prepare_denoiser", wraps=denoiser.prepare_denoiser) as prepare:
            assert (within(70) - expected).norm() <= 1e-5 * expected.norm()
        assert prepare.call_args.args[0].shape[1] < 64 and not samplers.reasons("score_model")
        with pytest.raises(torch.OutOfMemoryError):
            within(0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    samplers.agree(arguments)
