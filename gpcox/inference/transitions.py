"""One exact Markov step for each chain, in whitened coordinates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpcox.arrays import Array
from gpcox.inference import devices
from gpcox.inference.whitening import Point


class State(NamedTuple):
    position: tuple[Array, Array]  # (u, z)
    excess: Array  # infinite for a state not yet evaluated, which takes any finite proposal
    gradient: tuple[Array, Array]
    point: Point
    watched: Array  # the log expected counts of a few bins


def _evaluate(shared: Any, position: tuple[Array, Array]) -> State:
    problem, whitening, watched = shared[:3]
    value_and_grad = jax.value_and_grad(lambda q: whitening.excess(problem, *q), has_aux=True)
    (excess, (point, eta)), gradient = value_and_grad(position)
    return State(position, excess, gradient, point, eta[watched])


def _square(tree: Any) -> Array:
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)) / 2


@devices.batched
def hamiltonian(shared: Any, item: Any) -> tuple[State, dict[str, Array]]:
    """Hamiltonian Monte Carlo that follows the standard normal exactly, by rotation.

    Only the posterior's departure from it limits the step, however many latents there are.
    """
    start, momentum, angle, threshold = item
    steps, cos, sin = shared[3], jnp.cos(angle), jnp.sin(angle)

    def step(i: Array, carry: Any) -> Any:
        state, p = carry
        kick = jnp.where(i == 0, angle / 2, angle)
        p = jax.tree.map(lambda p, g: p - kick * g, p, state.gradient)
        q = jax.tree.map(lambda q, p: cos * q + sin * p, state.position, p)
        return _evaluate(shared, q), jax.tree.map(lambda q, p: cos * p - sin * q, state.position, p)

    end, p = jax.lax.fori_loop(0, steps, step, (start, momentum))
    p = jax.tree.map(lambda p, g: p - angle / 2 * g, p, end.gradient)
    error = end.excess - start.excess + _square((end.position, p))
    error -= _square((start.position, momentum))
    error = jnp.where(jnp.isnan(error), jnp.inf, error)
    moved = -error > threshold
    state = jax.tree.map(lambda new, old: jnp.where(moved, new, old), end, start)
    return state, {"acceptance_rate": jnp.exp(-jnp.maximum(error, 0)), "moved": moved}


@devices.batched
def no_u_turn(shared: Any, item: Any) -> tuple[State, dict[str, Array]]:
    """NumPyro's No-U-Turn sampler. `shared[3]` is the greatest depth of its tree."""
    from numpyro.infer.hmc_util import (
        IntegratorState,
        build_tree,
        euclidean_kinetic_energy,
        velocity_verlet,
    )

    start, momentum, size, seed = item
    problem, whitening = shared[:2]
    cut = len(start.position[0])

    def potential(q: Array) -> Array:
        return whitening.excess(problem, q[:cut], q[cut:])[0] + q @ q / 2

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
        max_tree_depth=(shared[3], 10),
    )
    state = _evaluate(shared, (tree.z_proposal[:cut], tree.z_proposal[cut:]))
    state = state._replace(excess=jnp.where(jnp.isnan(state.excess), jnp.inf, state.excess))
    return state, {
        "acceptance_rate": tree.sum_accept_probs / jnp.maximum(tree.num_proposals, 1),
        "moved": (tree.z_proposal != q).any(),
        "diverging": tree.diverging,
        "n_steps": tree.num_proposals,
        "energy": tree.z_proposal_energy,
        "step_size": size,
    }
