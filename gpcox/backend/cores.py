"""Work in NumPy: in pieces that fit a core's cache, on every core."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

PIECE = 120_000  # numbers in each of a piece's arrays
_SHARED = 16  # times its own numbers that a piece may read of what all pieces share
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MOST_THREADS = 8  # more would only queue for the interpreter


@functools.lru_cache(1)
def _libraries(modules: int) -> ThreadpoolController:
    """Finding them is slow, and only an import brings a new one."""
    return ThreadpoolController()


class _BlasLimit:
    """One thread for BLAS, from when the first user enters until the last one leaves.

    Only the thread that set a limit can lift it, so both are left to a thread of its own.
    """

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.owner, limit = ThreadPoolExecutor(1), _libraries(len(sys.modules)).limit
                self.limit = self.owner.submit(limit, limits=1, user_api="blas").result()
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.owner.submit(self.limit.restore_original_limits)
                self.owner.shutdown()


_blas = _BlasLimit()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """No warnings for trial steps that overflow, and no BLAS threads spinning against ours."""
    with _blas, np.errstate(all="ignore"):
        yield


def each(function: Callable[[Any], Any], items: Any) -> list[Any]:
    """`map` on all cores. NumPy lets go of the interpreter while it works on large arrays."""
    if len(items) <= 1 or CORES == 1:
        return [function(item) for item in items]
    context, double = contextvars.copy_context(), jax.dtypes.canonicalize_dtype(float) == np.float64

    def run(item: Any) -> Any:
        # JAX keeps its settings by thread, and a user's kernel may be written in it.
        with jax.enable_x64(double), jax.numpy_rank_promotion("allow"):
            return context.copy().run(function, item)

    with ThreadPoolExecutor(min(CORES, MOST_THREADS)) as pool:
        return list(pool.map(run, items))


def in_pieces(function: Callable[[Any], Any], batch: Any, width: int, shared: int = 0) -> Any:
    """`function(batch)`, for work that takes `width` numbers a row and reads `shared` others."""
    rows = len(jax.tree.leaves(batch)[0])
    wanted = -(-rows * width // PIECE)
    # Each piece reads the large matrices afresh, so with those, fewer pieces are quicker.
    wanted = min(wanted, max(2, -(-rows * width * _SHARED // (shared + 1))))
    if wanted == 1:
        return function(batch)
    # The pieces do not depend on the number of cores, so neither does the rounding.
    ends = np.linspace(0, rows, min(rows, wanted + wanted % 2) + 1).astype(int)
    pieces = [jax.tree.map(lambda a, i=i, j=j: a[i:j], batch) for i, j in pairwise(ends)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *each(function, pieces))
