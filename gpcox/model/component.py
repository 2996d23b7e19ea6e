"""The spectral GP as a component of the user's own NumPyro models."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro

from gpcox.backend.arrays import Array, in_float64
from gpcox.data.grid import Grid, check_size
from gpcox.kernels import Kernel
from gpcox.kernels.resolve import Domain, resolve
from gpcox.model.view import latent_site, white
from gpcox.priors.parameters import Parameters, bind
from gpcox.terms import summands
from gpcox.terms.sizing import Plan

_SHARPEST = 1000  # the likelihood is unknown, so allow for one that sees a thirtieth of the sd


class SpectralGP:
    """A Gaussian process on evenly spaced `points` (an array, or a tuple of one per axis).

    Build it once, outside the model. In the model, `gp("f")` samples the kernel's free
    parameters (`f_scale`, ...) and the latents, and returns the field, recorded as `f`.
    `padding` is by default enough for nine in ten of the prior's length scales.
    """

    @in_float64
    def __init__(self, kernel: Kernel, points: Any, padding: float | None = None) -> None:
        edges = []
        for axis in points if isinstance(points, tuple) else (points,):
            x = np.asarray(axis, float)
            steps = np.diff(x.ravel())
            if x.ndim != 1 or len(x) < 2 or not np.ptp(steps) < 1e-2 * steps.mean():
                raise ValueError("The points of a SpectralGP must rise in even steps on each axis.")
            edges.append(np.linspace(x[0], x[-1] + steps.mean(), len(x) + 1) - steps.mean() / 2)
        bounds = [(float(e[0]), float(e[-1])) for e in edges]
        self._parameters, grid = Parameters(), Grid(tuple(edges))
        kernel = resolve(kernel, Domain(bounds, [0] * len(edges), anchored=True), self._parameters)
        t = np.random.default_rng(0).standard_normal((200, len(self._parameters.priors)))
        likely = self._parameters.values(t)
        self._terms, self.shape = summands.split(kernel, bounds), grid.shape
        variance = sum(term.variance(likely, len(edges)) for term in self._terms if not term.trend)
        margins = None if padding is None else [padding] * len(edges)
        plan = Plan(grid, padding=margins, density=_SHARPEST / (np.median(variance) or 1.0))
        self._bases = [plan.basis(term, likely) for term in self._terms]
        check_size(sum(basis.size for basis in self._bases), "The padded grid")

    def __call__(self, name: str) -> Array:
        values, field = self._parameters.sample(f"{name}_"), 0.0
        for index, (basis, term) in enumerate(zip(self._bases, self._terms)):
            latents = white(f"{name}_{latent_site(index)}", basis.size)
            coefficients = basis.coefficients(latents, basis.spectrum(bind(term.kernel, values)))
            field += basis.cells(basis.shaped(coefficients))[0]
        return numpyro.deterministic(name, jnp.broadcast_to(field, self.shape))
