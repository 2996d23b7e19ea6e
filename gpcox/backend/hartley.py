"""The Hartley transform, and the spectra of even functions, in any dimension."""

import math

import jax
import numpy as np

from gpcox.backend.arrays import Array, cut, fft, namespace


def hartley(x: Array, ndim: int) -> Array:
    """`sum_k x[k] (cos + sin)(2 pi j . k / n)` over the last `ndim` axes."""
    if ndim == 0:
        return x
    if namespace(x) is np:
        return _hartley(x, ndim)
    # The transform is symmetric and its own inverse. Saying so makes its gradient one more
    # real FFT, where autodiff would use a complex FFT of twice the cost.
    size = math.prod(x.shape[-ndim:])
    return jax.lax.custom_linear_solve(
        lambda y: _hartley(y, ndim) / size, x, lambda _, y: _hartley(y, ndim), symmetric=True
    )


def _hartley(x: Array, ndim: int) -> Array:
    xp, axes = namespace(x), tuple(range(-ndim, 0))
    half = fft(x).rfftn(x, axes=axes)
    back = half[..., (x.shape[-1] - 1) // 2 : 0 : -1]
    mirror = back.real + back.imag
    for axis in axes[:-1]:
        mirror = xp.concatenate([cut(mirror, axis, 1), cut(mirror, axis, None, 0, -1)], axis)
    return xp.concatenate([half.real - half.imag, mirror], axis=-1)


def unfold(half: Array, shape: tuple[int, ...]) -> Array:
    """The whole of an array that is even along its last axes, from indices 0 to n // 2."""
    for axis, size in enumerate(shape, -len(shape)):
        half = _mirrored(half, axis, size)
    return half


def _mirrored(half: Array, axis: int, size: int) -> Array:
    return namespace(half).concatenate([half, cut(half, axis, (size - 1) // 2, 0, -1)], axis)


def even_transform(half: Array, shape: tuple[int, ...]) -> Array:
    """The Fourier transform of an even array, from and to indices 0 to n // 2."""
    for axis, size in enumerate(shape, -len(shape)):
        half = fft(half).rfft(_mirrored(half, axis, size), axis=axis).real
    return half


def fast_size(least: int) -> int:
    """The smallest FFT-friendly length from `least` up."""
    return min(odd << max(0, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5, 9, 15, 25, 45))
