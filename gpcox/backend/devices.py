"""Spread a batch of draws or chains over every device that JAX knows, on one machine or many."""

import contextlib
import contextvars
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gpcox.backend import cores
from gpcox.backend.arrays import namespace

_pinned: contextvars.ContextVar[bool] = contextvars.ContextVar("pinned", default=False)


_forked: list[bool] = []  # not empty in a child of a process in which JAX had started


def _note_fork() -> None:
    bridge = sys.modules["jax._src.xla_bridge"]
    if bridge.backends_are_initialized():
        _forked.append(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def require_jax() -> None:
    """JAX's threads do not survive a fork, and it would wait for them for ever."""
    if _forked:
        raise RuntimeError(
            "This fit needs JAX, which cannot run in a forked process. Use gpcox.fit_many, or "
            "start workers with multiprocessing.get_context('spawn')."
        )


@contextlib.contextmanager
def only(device: Any) -> Iterator[None]:
    """Keep this thread's work on one device."""
    token = _pinned.set(True)
    try:
        with jax.default_device(device):
            yield
    finally:
        _pinned.reset(token)


def mesh() -> Mesh | None:
    return None if _pinned.get() or jax.device_count() == 1 else Mesh(jax.devices(), ("batch",))


def round_up(batch: int) -> int:
    """The least batch size from `batch` up that the devices can share equally."""
    devices = mesh()
    return batch if devices is None else -(-batch // devices.size) * devices.size


def accelerated(large: bool) -> bool:
    """Whether there is more to gain than on one CPU, where NumPy needs no compilation."""
    return large if jax.default_backend() != "cpu" else mesh() is not None


def cast(tree: Any, kind: Any) -> Any:
    """The arrays in NumPy, with every float of one `kind`."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda a: a.astype(kind, copy=False) if a.dtype.kind == "f" else a, arrays)


def put(tree: Any, split: bool = False) -> Any:
    """Copy arrays to every device, or `split` their first axis among the devices."""
    require_jax()
    # Views, since JAX would reuse an array's earlier conversion to another precision.
    tree = jax.tree.map(np.ndarray.view, cast(tree, jax.dtypes.canonicalize_dtype(float)))
    devices = mesh()
    if devices is None:
        return jax.device_put(tree)
    sharding = NamedSharding(devices, PartitionSpec("batch") if split else PartitionSpec())

    def place(leaf: Any) -> Any:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

    return jax.tree.map(place, tree)


class Arithmetic(NamedTuple):
    """How the inner loops run."""

    single: bool  # in single precision
    compiled: bool  # on the devices, and not in NumPy

    @property
    def kind(self) -> Any:
        return np.float32 if self.single else np.float64

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The context in which to run them. A GPU would otherwise round products to 10 bits."""
        with jax.enable_x64(not self.single), jax.default_matmul_precision("highest"):
            yield

    def put(self, tree: Any) -> Any:
        with self.active():
            return put(tree) if self.compiled else cast(tree, self.kind)


def get(tree: Any) -> Any:
    """The arrays in NumPy, whole, on every process."""

    def fetch(leaf: Any) -> np.ndarray:
        if getattr(leaf, "is_fully_addressable", True) or leaf.is_fully_replicated:
            return np.asarray(leaf)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch, tree)


def batched(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Run `function(shared, batch)` in NumPy, or compiled if `shared` is on the devices.

    `shared` is a tuple that starts with the problem or its Jacobian, which have `traits`.
    """

    def run(devices: Mesh | None, shared: Any, batch: Any) -> Any:
        if devices is None:
            return function(shared, batch)
        whole, split = PartitionSpec(), PartitionSpec("batch")
        return jax.shard_map(
            function, mesh=devices, in_specs=(whole, split), out_specs=split, check_vma=False
        )(shared, batch)

    run.__name__ = function.__name__
    compiled = jax.jit(run, static_argnums=0)

    def call(shared: Any, batch: Any) -> Any:
        def on_device(leaf: Any) -> Any:
            return leaf if isinstance(leaf, jax.Array) else put(leaf, split=True)

        if namespace(shared[0]) is np:
            batch, width = cast(batch, jax.dtypes.canonicalize_dtype(float)), shared[0].traits.width
            largest = max(map(np.size, jax.tree.leaves(shared)))
            return cores.in_pieces(functools.partial(function, shared), batch, width, largest)
        return compiled(mesh(), shared, jax.tree.map(on_device, batch))

    return call


def compiled_rows(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Make `function(shared, row)`, written in JAX for one row, serve any arrays.

    Each array of `rows` has one axis of its own, after any leading ones. NumPy arrays go through
    compiled code, and come back as NumPy arrays.
    """
    batched = jax.jit(jax.vmap(function, (None, 0)))

    def call(shared: Any, rows: Any) -> Any:
        xp, leaves = namespace(shared, rows), jax.tree.leaves(rows)
        lead = np.broadcast_shapes(*(leaf.shape[:-1] for leaf in leaves))
        count = math.prod(lead)
        # Sizes that are powers of 4 keep the compilations few.
        size = 4 ** math.ceil(math.log(count, 4) - 1e-9) if xp is np else count

        def stack(leaf: Any) -> Any:
            leaf = xp.broadcast_to(leaf, (*lead, leaf.shape[-1])).reshape(count, leaf.shape[-1])
            return leaf if size == count else leaf[np.arange(size) % count]

        def unstack(leaf: Any) -> Any:
            leaf = np.array(leaf)[:count] if xp is np else leaf
            return leaf.reshape(*lead, *leaf.shape[1:])

        require_jax()
        return jax.tree.map(unstack, batched(shared, jax.tree.map(stack, rows)))

    return call
