"""A point or a quaternion is a tuple of its coordinates, and a matrix one of its rows."""

import triton
import triton.language as tl


@triton.jit
def load_points(Points, atom, inside):
    points = ()
    for axis in tl.static_range(3):
        points = points + (tl.load(Points + 3 * atom + axis, inside, 0.0).to(tl.float32),)
    return points


@triton.jit
def mixed(a, b, a_factor, b_factor):
    return a_factor * a[0] + b_factor * b[0], a_factor * a[1] + b_factor * b[1], a_factor * a[2] + b_factor * b[2]


@triton.jit
def summed(points, divisor):
    return tl.sum(points[0]) / divisor, tl.sum(points[1]) / divisor, tl.sum(points[2]) / divisor


@triton.jit
def turned(point, r, i, j, k):
    """By the rotation of a quaternion, whose length does not count."""
    x, y, z = point
    scale = 1 / (r * r + i * i + j * j + k * k)
    return (
        (x * (r * r + i * i - j * j - k * k) + y * (2 * (i * j - k * r)) + z * (2 * (i * k + j * r))) * scale,
        (x * (2 * (i * j + k * r)) + y * (r * r - i * i + j * j - k * k) + z * (2 * (j * k - i * r))) * scale,
        (x * (2 * (i * k - j * r)) + y * (2 * (j * k + i * r)) + z * (r * r - i * i - j * j + k * k)) * scale,
    )


@triton.jit
def inner(a, b):
    # As plain sums, these crash the vectorizer of Triton 3.9 for AMD cards.
    return tl.fma(a[3], b[3], tl.fma(a[2], b[2], tl.fma(a[1], b[1], a[0] * b[0])))


@triton.jit
def best_quaternion(covariance, SQUARINGS: tl.constexpr):
    """As in the reference. Every thread works it out for itself."""
    entries, squares = (), tl.zeros([], tl.float64)
    for index in tl.static_range(9):
        entries = entries + (covariance[index // 3][index % 3].to(tl.float64),)
        squares += entries[index] * entries[index]
    xx, xy, xz, yx, yy, yz, zx, zy, zz = entries
    shift = 2 * tl.sqrt(squares) + 1e-30
    a = (shift + xx + yy + zz, yz - zy, zx - xz, xy - yx)
    b = (yz - zy, shift + xx - yy - zz, xy + yx, zx + xz)
    c = (zx - xz, xy + yx, shift - xx + yy - zz, yz + zy)
    d = (xy - yx, zx + xz, yz + zy, shift - xx - yy + zz)
    for _ in range(SQUARINGS):
        trace = a[0] + b[1] + c[2] + d[3]
        scale, squared = 1 / (trace * trace), ()
        for row in tl.static_range(4):
            own = (a, b, c, d)[row]
            squared = squared + (
                (inner(own, a) * scale, inner(own, b) * scale, inner(own, c) * scale, inner(own, d) * scale),
            )
        a, b, c, d = squared
    # Each row is now a multiple of the eigenvector, and that with the largest diagonal entry is the longest.
    top, best = tl.maximum(tl.maximum(a[0], b[1]), tl.maximum(c[2], d[3])), ()
    for axis in tl.static_range(4):
        entry = tl.where(b[1] == top, b[axis], tl.where(c[2] == top, c[axis], d[axis]))
        best = best + (tl.where(a[0] == top, a[axis], entry).to(tl.float32),)
    return best


@triton.jit
def noisy_and_denoised(X, Update, Factors, atom, inside):
    x = load_points(X, atom, inside)
    if Update is None:
        denoised = x
    else:
        skip, out = tl.load(Factors).to(tl.float32), tl.load(Factors + 1).to(tl.float32)
        denoised = mixed(x, load_points(Update, atom, inside), skip, out)
    return x, denoised


@triton.jit
def alignment(X, Update, Factors, Weights, first, atoms, SQUARINGS: tl.constexpr, BLOCK: tl.constexpr):
    """The centres of the noisy and of the denoised atoms, and the quaternion between them."""
    zero = tl.zeros([BLOCK], tl.float32)
    total, centre, target = zero, (zero, zero, zero), (zero, zero, zero)
    for start in range(0, atoms, BLOCK):
        atom = start + tl.arange(0, BLOCK)
        x, denoised = noisy_and_denoised(X, Update, Factors, first + atom, atom < atoms)
        weight = tl.load(Weights + atom, atom < atoms, 0.0).to(tl.float32)
        total, centre, target = total + weight, mixed(centre, x, 1.0, weight), mixed(target, denoised, 1.0, weight)
    centres = summed(centre, tl.sum(total)), summed(target, tl.sum(total))
    of_x, of_y, of_z = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
    for start in range(0, atoms, BLOCK):
        atom = start + tl.arange(0, BLOCK)
        x, denoised = noisy_and_denoised(X, Update, Factors, first + atom, atom < atoms)
        weight = tl.load(Weights + atom, atom < atoms, 0.0).to(tl.float32)
        x, denoised = mixed(x, centres[0], 1.0, -1.0), mixed(denoised, centres[1], 1.0, -1.0)
        of_x, of_y = mixed(of_x, denoised, 1.0, weight * x[0]), mixed(of_y, denoised, 1.0, weight * x[1])
        of_z = mixed(of_z, denoised, 1.0, weight * x[2])
    return centres[0], centres[1], best_quaternion((summed(of_x, 1.0), summed(of_y, 1.0), summed(of_z, 1.0)), SQUARINGS)


@triton.jit
def stepped(X, Update, Factors, atom, inside, motion):
    x, denoised = noisy_and_denoised(X, Update, Factors, atom, inside)
    if len(motion) > 0:
        r, i, j, k = motion[2]
        x = mixed(turned(mixed(x, motion[0], 1.0, -1.0), r, i, j, k), motion[1], 1.0, 1.0)
    return mixed(x, mixed(x, denoised, 1.0, -1.0), 1.0, tl.load(Factors + 2).to(tl.float32))


@triton.jit(do_not_specialize=["atoms"])
def reverse_step_kernel(
    X, Factors, Update, Weights, Quaternions, Shifts, Noise, Y, atoms,
    ALIGNS: tl.constexpr, SQUARINGS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0)
    first = sample.to(tl.int64) * atoms
    if ALIGNS:
        motion = alignment(X, Update, Factors, Weights, first, atoms, SQUARINGS, BLOCK)
    else:
        motion = ()
    if Noise is not None:
        zero = tl.zeros([BLOCK], tl.float32)
        total = (zero, zero, zero)
        for start in range(0, atoms, BLOCK):
            atom = start + tl.arange(0, BLOCK)
            x = stepped(X, Update, Factors, first + atom, atom < atoms, motion)
            total = mixed(total, x, 1.0, (atom < atoms).to(tl.float32))
        mean, quaternion = summed(total, atoms), ()
        for axis in tl.static_range(4):
            quaternion = quaternion + (tl.load(Quaternions + 4 * sample + axis).to(tl.float32),)
        shift, spread = load_points(Shifts, sample, True), tl.load(Factors + 3).to(tl.float32)
    for start in range(0, atoms, BLOCK):
        atom = start + tl.arange(0, BLOCK)
        x = stepped(X, Update, Factors, first + atom, atom < atoms, motion)
        if Noise is not None:
            # A row times a rotation's matrix turns the other way.
            x = turned(mixed(x, mean, 1.0, -1.0), -quaternion[0], quaternion[1], quaternion[2], quaternion[3])
            x = mixed(mixed(x, shift, 1.0, 1.0), load_points(Noise, first + atom, atom < atoms), 1.0, spread)
        for axis in tl.static_range(3):
            tl.store(Y + 3 * (first + atom) + axis, x[axis], atom < atoms)
