"""How the rate of events varies over time or space, with honest uncertainty."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpcox import datasets, exact, kernels, plots
    from gpcox.batch import fit_many
    from gpcox.comparison import backtest, compare, cross_validate
    from gpcox.component import SpectralGP
    from gpcox.inference.joint import MGVI
    from gpcox.observations.counts import Counts
    from gpcox.observations.events import Events
    from gpcox.posterior.estimate import Estimate
    from gpcox.process import CoxProcess
    from gpcox.results import Posterior, load

__version__ = "0.1.0"
__all__ = [
    "MGVI",
    "Counts",
    "CoxProcess",
    "Estimate",
    "Events",
    "Posterior",
    "SpectralGP",
    "backtest",
    "compare",
    "cross_validate",
    "datasets",
    "exact",
    "fit_many",
    "kernels",
    "load",
    "plots",
]
_HOMES = {
    "batch": ("fit_many",),
    "comparison": ("backtest", "compare", "cross_validate"),
    "component": ("SpectralGP",),
    "inference.joint": ("MGVI",),
    "observations.counts": ("Counts",),
    "observations.events": ("Events",),
    "posterior.estimate": ("Estimate",),
    "process": ("CoxProcess",),
    "results": ("Posterior", "load"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `gpcox --help` does not wait for JAX."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"gpcox.{home}"), name)
    if name in __all__:
        return importlib.import_module(f"gpcox.{name}")
    raise AttributeError(f"module 'gpcox' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
