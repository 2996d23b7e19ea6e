"""How the rate of events varies over time or space, with honest uncertainty."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpcox import datasets, exact, kernels, plots
    from gpcox.data.counts import Counts
    from gpcox.data.events import Events
    from gpcox.files.netcdf import load
    from gpcox.inference.joint import JointMGVI
    from gpcox.model.backtest import backtest
    from gpcox.model.batch import fit_many
    from gpcox.model.comparison import compare, cross_validate
    from gpcox.model.component import SpectralGP
    from gpcox.model.mgvi import MGVI
    from gpcox.model.process import CoxProcess
    from gpcox.observation.background import Background
    from gpcox.observation.delay import Delay
    from gpcox.observation.detection import Detection
    from gpcox.observation.likelihoods import Likelihood, ZeroInflated
    from gpcox.observation.noise import Noise, Outliers
    from gpcox.observation.observers import Observer, Several
    from gpcox.posterior.estimate import Estimate
    from gpcox.posterior.posterior import Posterior
    from gpcox.reading.read import read
    from gpcox.terms.base import Term
    from gpcox.terms.factor import Factor, RegionEffect
    from gpcox.terms.gp import GP, Varying
    from gpcox.terms.holidays import Holidays
    from gpcox.terms.season import Season
    from gpcox.terms.slope import Slope
    from gpcox.terms.smooth import Smooth
    from gpcox.terms.step import Step
    from gpcox.triggering.response import Triggering

__version__ = "0.2.0"
__all__ = [
    "GP",
    "MGVI",
    "Background",
    "Counts",
    "CoxProcess",
    "Delay",
    "Detection",
    "Estimate",
    "Events",
    "Factor",
    "Holidays",
    "JointMGVI",
    "Likelihood",
    "Noise",
    "Observer",
    "Outliers",
    "Posterior",
    "RegionEffect",
    "Season",
    "Several",
    "Slope",
    "Smooth",
    "SpectralGP",
    "Step",
    "Term",
    "Triggering",
    "Varying",
    "ZeroInflated",
    "backtest",
    "compare",
    "cross_validate",
    "datasets",
    "exact",
    "fit_many",
    "kernels",
    "load",
    "plots",
    "read",
]
_HOMES = {
    "data.counts": ("Counts",),
    "data.events": ("Events",),
    "files.netcdf": ("load",),
    "inference.joint": ("JointMGVI",),
    "model.mgvi": ("MGVI",),
    "model.batch": ("fit_many",),
    "model.backtest": ("backtest",),
    "model.comparison": ("compare", "cross_validate"),
    "model.component": ("SpectralGP",),
    "model.process": ("CoxProcess",),
    "observation.background": ("Background",),
    "observation.delay": ("Delay",),
    "observation.detection": ("Detection",),
    "observation.likelihoods": ("Likelihood", "ZeroInflated"),
    "observation.observers": ("Observer", "Several"),
    "posterior.estimate": ("Estimate",),
    "posterior.posterior": ("Posterior",),
    "reading.read": ("read",),
    "terms.base": ("Term",),
    "terms.factor": ("Factor", "RegionEffect"),
    "terms.gp": ("GP", "Varying"),
    "observation.noise": ("Noise", "Outliers"),
    "terms.holidays": ("Holidays",),
    "terms.season": ("Season",),
    "terms.slope": ("Slope",),
    "terms.smooth": ("Smooth",),
    "terms.step": ("Step",),
    "triggering.response": ("Triggering",),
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
