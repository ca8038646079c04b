from support.targets import TARGETS

from trinorm.blocks.rows.projection import Key, Tiling, candidates


def test_blackwell_is_not_offered_the_fp32_tiles_that_overflow_its_shared_memory():
    """Triton 3.6 gives them 245,808 bytes there, of 232,448."""
    key, large = Key(parts=2, factors=1, fills_card=True), Tiling(128, 128, 64, 8, 3)
    assert candidates(key, TARGETS["sm_90"])[0] == large
    assert large not in candidates(key, TARGETS["sm_100"])


def test_blackwell_is_not_offered_the_swiglu_that_overflows_its_tensor_memory():
    """Triton 3.6 gives it 576 columns, of 512."""
    key, large = Key(parts=2, factors=3, fills_card=True), Tiling(128, 64, 32, 8, 3)
    assert candidates(key, TARGETS["sm_90"])[0] == large
    assert large not in candidates(key, TARGETS["sm_100"])
