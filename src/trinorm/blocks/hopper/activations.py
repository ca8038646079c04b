"""Activations. For 16 bits, one special function gives a sigmoid in a single instruction."""

from trinorm.runtime.gluon import gl, gluon


@gluon.jit
def tanh(x):
    """`v * sigmoid(g) = v/2 * (1 + tanh(g/2))`, so kernels save the halving where their products come halved."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def sigmoid(x):
    return 0.5 * tanh(0.5 * x) + 0.5


@gluon.jit
def exact_sigmoid(x):
    """To fp32's precision. `exp` and `/` would add six instructions, for the sake of subnormal numbers."""
    return gl.inline_asm_elementwise(
        "{ .reg .f32 v; mul.f32 v, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 v, v;"
        " add.f32 v, v, 1.0; rcp.approx.ftz.f32 $0, v; }",
        "=f,f", [x], gl.float32, True, 1,
    )  # fmt: skip
