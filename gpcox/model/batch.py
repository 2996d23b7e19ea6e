"""Fit many independent models: a share on each machine, and there on every core or device."""

import dataclasses
import pickle
import time
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gpcox.backend import cores, devices
from gpcox.model.process import CoxProcess
from gpcox.posterior.diagnostics import UntrustedFitWarning
from gpcox.posterior.posterior import Posterior

Job = tuple[CoxProcess, dict[str, Any]]
_WORKERS_ABOVE = 4.0  # seconds of work, which repay starting other processes


def fit_many(models: Iterable[CoxProcess], *, seed: int = 0, **options: Any) -> list[Posterior]:
    """Fit independent models side by side. Model `i` gets `fit(seed=seed + i, **options)`."""
    jobs = [(m, {"progress": False, **options, "seed": seed + i}) for i, m in enumerate(models)]
    machines = jax.process_count()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UntrustedFitWarning)
        own = _on_this_machine(jobs[jax.process_index() :: machines])
    fits = own if machines == 1 else _gather(own, len(jobs))
    fits = [dataclasses.replace(fit, model=model) for fit, (model, _) in zip(fits, jobs)]
    for index, fit in enumerate(fits):
        if not fit.diagnostics.ok:
            warnings.warn(f"Model {index}: {fit.diagnostics}", UntrustedFitWarning, stacklevel=2)
    return fits


def _fit(job: Job, device: int = 0) -> Posterior:
    with devices.only(jax.local_devices()[device % jax.local_device_count()]):
        fit = job[0].fit(**job[1])
    return dataclasses.replace(fit, model=None)  # it need not travel back


def _on_this_machine(jobs: list[Job]) -> list[Posterior]:
    start = time.perf_counter()
    first, rest = [_fit(job) for job in jobs[:1]], jobs[1:]
    if jax.default_backend() != "cpu":
        # Two threads a device keep it busy while one runs Python.
        with cores.quiet(), ThreadPoolExecutor(2 * jax.local_device_count()) as pool:
            return first + list(pool.map(_fit, rest, range(1, len(jobs))))
    count = min(len(rest), cores.CORES)
    if count > 1 and (time.perf_counter() - start) * len(rest) > _WORKERS_ABOVE:
        import joblib

        # Processes, since small fits spend too long in Python for threads to help.
        count = min(count, joblib.cpu_count())  # which knows a container's quota
        workers = joblib.Parallel(count, max_nbytes=None, initializer=_enlist)
        try:
            return first + workers(map(joblib.delayed(_fit), rest))
        except pickle.PicklingError:
            pass  # a covariate's function may hold what cannot leave this process
    return first + [_fit(job) for job in rest]


def _enlist() -> None:
    jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore", UntrustedFitWarning)
    cores.CORES = 1


def _gather(own: list[Posterior], total: int) -> list[Posterior]:
    """Every machine's fits, in the order of the models."""
    from jax.experimental.multihost_utils import process_allgather

    fits = []
    for turn in range(-(-total // jax.process_count())):
        packed = np.frombuffer(pickle.dumps(own[turn : turn + 1]), np.uint8)
        longest = process_allgather(len(packed)).max()
        for row in process_allgather(np.pad(packed, (0, longest - len(packed)))):
            fits += pickle.loads(row)
    return fits
