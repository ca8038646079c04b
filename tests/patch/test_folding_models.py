"""The real triangle updates of the folding models."""

import pytest
import torch
from support.folding import (
    boltz_update,
    esmfold2_update,
    esmfold_update,
    openfold3_fused_update,
    openfold3_update,
    protenix_update,
)
from support.patching import assert_same, kernels, ours, output_and_gradients

import trinorm

WITH_FLAGS = [openfold3_update, openfold3_fused_update, protenix_update, esmfold_update]


@pytest.mark.parametrize("direction", ["Outgoing", "Incoming"])
@pytest.mark.parametrize("family", [boltz_update, esmfold2_update, *WITH_FLAGS])
def test_outputs_gradients_and_dtypes(family, direction, pair, z, mask, device):
    patched, module = pair(family(direction))
    with (kernels if direction == "Incoming" else ours)("triangle"):
        assert_same(output_and_gradients(patched, z[:1], mask[:1]), output_and_gradients(module, z[:1], mask[:1]))
    for x in (z, z.bfloat16()):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours("triangle"):
            assert_same(patched(x, mask), module(x, mask), 3e-2)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("add, direction", [(True, "Outgoing"), (False, "Incoming")])
@pytest.mark.parametrize("family", WITH_FLAGS)
def test_in_place_flags(family, add, direction, pair, z, mask):
    patched, module = pair(family(direction))
    trinorm.patch(patched, memory="low")
    mine, theirs = z.clone(), z.clone()
    with torch.no_grad():
        expected = module(theirs, mask, inplace_safe=True, _add_with_inplace=add)
        with (kernels if family is openfold3_update and add else ours)("triangle"):
            actual = patched(mine, mask, inplace_safe=True, _add_with_inplace=add)
    assert_same(actual, expected)
    assert_same(mine, theirs)
    assert (actual is mine) == (expected is theirs)


def test_flags_are_read_by_each_models_own_positions(pair, z, mask):
    patched, module = pair(openfold3_update("Outgoing"))
    with torch.no_grad():
        update = module(z, mask)
        assert_same(patched(z.clone(), mask, True, False, False, True), z + update)
        assert_same(patched(z.clone(), mask, False, False, False, True), update)
        # The fourth chooses cuEquivariance, with which OpenFold 3 neither adds nor overwrites.
        kept = z.clone()
        assert_same(patched(kept, mask, True, True, False, True), update)
        assert torch.equal(kept, z)

        patched, module = pair(protenix_update("Outgoing"))
        assert_same(patched(kept, mask, True, True, 4, "cuequivariance"), z + module(z, mask))
        assert_same(patched(kept, mask, True, False, 4, "cuequivariance"), module(z, mask))
        assert torch.equal(kept, z)


def test_in_place_with_gradients_is_the_models_own_business(pair, z, mask):
    patched, module = pair(openfold3_update("Outgoing"))
    with ours():
        assert_same(patched(z.clone(), mask, inplace_safe=True), module(z.clone(), mask, inplace_safe=True), 0)


def test_template_stacks_and_masks_without_a_batch(pair, z, mask):
    patched, module = pair(protenix_update("Incoming"))
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z[:, None], mask[0]), module(z[:, None], mask[0]))
        assert_same(patched(z[0]), module(z[0]))


def test_esmfold2_may_change_its_chunk_size(pair, z, mask):
    patched, module = pair(esmfold2_update("Outgoing"))
    patched.chunk_size = None
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z, visibility=mask), module(z, mask))


def test_boltz_needs_no_cuequivariance_for_use_kernels(pair, z, mask):
    patched, module = pair(boltz_update("Outgoing"))
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z, mask=mask, use_kernels=True), module(z, mask))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("add", [False, True])
def test_openfold_2_on_cuequivariance_returns_a_new_tensor(pair, z, mask, add, hooked):
    """ESMFold's update is OpenFold 2's, but for this flag."""
    module = esmfold_update()

    class OpenFold2(type(module)):
        def forward(
            self,
            z,
            mask=None,
            inplace_safe=False,
            _add_with_inplace=False,
            use_cuequivariance_multiplicative_update=False,
        ):
            assert not use_cuequivariance_multiplicative_update
            return super().forward(z, mask, inplace_safe, _add_with_inplace)

    module.__class__ = OpenFold2
    patched, module = pair(module)
    if hooked:
        patched.linear_z.register_forward_hook(lambda *_: None)
    kept = z.clone()
    with torch.no_grad(), ours(*["triangle"][hooked:]):
        assert_same(patched(kept, mask, True, add, True), module(z, mask) + z * add)
    assert torch.equal(kept, z)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "family, flags",
    [
        (boltz_update, {"use_kernels": True}),
        (openfold3_update, {"use_cueq_triangle_kernels": True, "inplace_safe": True, "_add_with_inplace": True}),
        (openfold3_update, {"use_triton_triangle_kernels": True, "inplace_safe": True, "_add_with_inplace": True}),
        (
            protenix_update,
            {"triangle_multiplicative": "cuequivariance", "inplace_safe": True, "_add_with_inplace": True},
        ),
    ],
)
def test_a_fallback_calls_the_children_and_keeps_the_flags_meaning(family, flags, pair, z, mask):
    patched, _ = pair(family())
    fused_input, own_input, seen = z.clone(), z.clone(), []
    with torch.no_grad():
        expected = patched(fused_input, mask, **flags)
        for child in patched.children():
            child.register_forward_hook(lambda child, args, y: seen.append(child))
        with ours():
            assert_same(patched(own_input, mask, **flags), expected)
    assert_same(own_input, fused_input)
    assert {child for child in patched.children() if hasattr(child, "weight")} <= set(seen)
