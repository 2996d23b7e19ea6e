"""Work in NumPy: in pieces that fit a core's cache, on every core."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

PIECE = 120_000  # numbers in each of a piece's arrays
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_limiting = threading.Lock()


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """No warnings for trial steps that overflow, and no BLAS threads spinning against ours."""
    np.empty(30_000_000, np.uint8)  # after freeing this, glibc reuses the pages of temporaries
    with contextlib.ExitStack() as stack:
        # The limit holds for the whole process, so only one caller may set and undo it.
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_libraries().limit(limits=1, user_api="blas"))
        stack.enter_context(np.errstate(all="ignore"))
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

    with ThreadPoolExecutor(min(CORES, 8)) as pool:  # more would only queue for the interpreter
        return list(pool.map(run, items))


def in_pieces(function: Callable[[Any], Any], batch: Any, width: int) -> Any:
    """`function(batch)`, for work that takes `width` numbers a row."""
    rows = len(jax.tree.leaves(batch)[0])
    wanted = -(-rows * width // PIECE)
    if wanted == 1:
        return function(batch)
    # The pieces do not depend on the number of cores, so neither does the rounding.
    ends = np.linspace(0, rows, min(rows, wanted + wanted % 2) + 1).astype(int)
    pieces = [jax.tree.map(lambda a, i=i, j=j: a[i:j], batch) for i, j in pairwise(ends)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *each(function, pieces))
