"""Spread a batch of draws or chains over every device that JAX knows, on one machine or many."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gpcox import cores
from gpcox.arrays import namespace

_pinned: contextvars.ContextVar[bool] = contextvars.ContextVar("pinned", default=False)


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


def accelerated() -> bool:
    """Whether there is more to gain than on one CPU, where NumPy needs no compilation."""
    return jax.default_backend() != "cpu" or mesh() is not None


def cast(tree: Any, kind: Any) -> Any:
    """The arrays in NumPy, with every float of one `kind`."""
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(lambda a: a.astype(kind, copy=False) if a.dtype.kind == "f" else a, arrays)


def put(tree: Any, split: bool = False) -> Any:
    """Copy arrays to every device, or `split` their first axis among the devices."""
    # Views, since JAX would reuse an array's earlier conversion to another precision.
    tree = jax.tree.map(np.ndarray.view, cast(tree, jax.dtypes.canonicalize_dtype(float)))
    devices = mesh()
    if devices is None:
        return jax.device_put(tree)
    sharding = NamedSharding(devices, PartitionSpec("batch") if split else PartitionSpec())

    def place(leaf: Any) -> Any:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

    return jax.tree.map(place, tree)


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

    `shared` is a tuple that starts with the problem.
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
            batch = cast(batch, jax.dtypes.canonicalize_dtype(float))
            return cores.in_pieces(functools.partial(function, shared), batch, shared[0].width)
        return compiled(mesh(), shared, jax.tree.map(on_device, batch))

    return call
