"""One exact Markov step for each chain, in whitened coordinates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpcox.backend import devices
from gpcox.backend.arrays import Array, namespace, while_loop
from gpcox.inference import settings
from gpcox.inference.problem import Problem
from gpcox.inference.whitening import Point


class Target(NamedTuple):
    problem: Problem
    coordinates: Any  # a Whitening or a Shear
    table: Any  # of amplitudes; if None, JAX differentiates the true ones
    watched: Array  # a few bins
    held: Any  # see `leaps`

    def at(self, values: Array) -> tuple[Problem, Any]:
        """The problem and the coordinates, for any held latents' values."""
        return self[:2] if self.held is None else self.held.bind(*self[:2], values)


class Info(NamedTuple):
    """Of each chain's step, under the names that ArviZ knows."""

    acceptance_rate: Array
    moved: Array
    diverging: Array
    n_steps: Array
    energy: Array
    step_size: Array


class State(NamedTuple):
    position: tuple[Array, Array]  # (u, z)
    excess: Array  # infinite for a state not yet evaluated, which takes any finite proposal
    gradient: tuple[Array, Array]
    point: Point
    watched: Array  # the log expected counts of a few bins
    held: Array


def _square(tree: Any) -> Array:
    return sum(namespace(leaf).vecdot(leaf, leaf) for leaf in jax.tree.leaves(tree)) / 2


@devices.batched
def hamiltonian(shared: Any, chains: Any) -> tuple[State, Info]:
    """Hamiltonian Monte Carlo that follows the standard normal exactly, by rotation.

    Only the posterior's departure from it limits the step, however many latents there are.
    """
    target, steps = Target(*shared[:-1]), shared[-1]
    start, momentum, angle, threshold = chains
    (problem, coordinates), table = target.at(start.held), target.table
    xp, angle = namespace(angle), angle[:, None]
    cos, sin = xp.cos(angle), xp.sin(angle)

    def kick(p: Any, gradient: Any, length: Array) -> Any:
        return tuple(p - length * g for p, g in zip(p, gradient))

    def rotate(q: Any, p: Any) -> Any:
        return tuple(zip(*((cos * q + sin * p, cos * p - sin * q) for q, p in zip(q, p))))

    def step(carry: Any) -> Any:
        done, q, p = carry
        return done + 1, *rotate(q, kick(p, coordinates.force(problem, *q, table), angle))

    first = rotate(start.position, kick(momentum, start.gradient, angle / 2))
    carry: Any = (1, *first)
    _, q, p = while_loop(lambda carry: carry[0] < steps, step, carry)
    excess, point, eta, gradient = coordinates.with_force(problem, *q, table)
    end = State(q, excess, gradient, point, eta[:, target.watched], start.held)
    error = excess - start.excess + _square((q, kick(p, gradient, angle / 2)))
    error -= _square((start.position, momentum))
    error = xp.where(xp.isnan(error), np.inf, error)
    moved = -error > threshold

    def choose(new: Array, old: Array) -> Array:
        return xp.where(moved.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    acceptance, counts = xp.exp(-xp.maximum(error, 0)), xp.full(moved.shape, steps)
    info = Info(acceptance, moved, error > settings.DIVERGENT, counts, start.excess, angle[:, 0])
    return jax.tree.map(choose, end, start), info


@devices.batched
def excess_of(shared: Any, chains: Any) -> Array:
    position, held = chains
    problem, coordinates = Target(*shared).at(held)
    return coordinates.evaluate(problem, *position)[0]


@devices.batched
def no_u_turn(shared: Any, chains: Any) -> tuple[State, Info]:
    return jax.vmap(_no_u_turn, (None, 0))(shared, chains)


def _no_u_turn(shared: Any, chain: Any) -> tuple[State, Info]:
    """NumPyro's No-U-Turn sampler, with gradients by JAX."""
    from numpyro.infer.hmc_util import (
        IntegratorState,
        build_tree,
        euclidean_kinetic_energy,
        velocity_verlet,
    )

    start, momentum, size, seed = chain
    target, depth = Target(*shared[:-1]), shared[-1]
    (problem, coordinates), cut = target.at(start.held), len(start.position[0])

    def potential(q: Array) -> Array:
        return coordinates.evaluate(problem, q[:cut], q[cut:])[0] + q @ q / 2

    q = jnp.concatenate(start.position)
    origin = IntegratorState(
        q, jnp.concatenate(momentum), start.excess + q @ q / 2, jnp.concatenate(start.gradient) + q
    )
    update = velocity_verlet(potential, euclidean_kinetic_energy)[1]
    tree = build_tree(
        update,
        euclidean_kinetic_energy,
        origin,
        jnp.ones(len(q)),
        size,
        jax.random.key(seed),
        max_tree_depth=(depth, 10),
    )
    position = (tree.z_proposal[:cut], tree.z_proposal[cut:])
    excess, point, eta, gradient = coordinates.with_force(problem, *position, None)
    excess = jnp.where(jnp.isnan(excess), jnp.inf, excess)
    state = State(position, excess, gradient, point, eta[target.watched], start.held)
    acceptance = tree.sum_accept_probs / jnp.maximum(tree.num_proposals, 1)
    moved, energy = (tree.z_proposal != q).any(), tree.z_proposal_energy
    return state, Info(acceptance, moved, tree.diverging, tree.num_proposals, energy, size)
