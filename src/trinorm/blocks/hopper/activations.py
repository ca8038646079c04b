"""Activations, from the one special function that gives a sigmoid in a single instruction."""

from trinorm.runtime.gluon import gl, gluon


@gluon.jit
def tanh(x):
    """`v * sigmoid(g) = v/2 * (1 + tanh(g/2))`, so kernels save the halving where their products come halved."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def sigmoid(x):
    return 0.5 * tanh(0.5 * x) + 0.5
