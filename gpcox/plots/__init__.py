"""Figures. Each draws on the matplotlib axes `ax`, or on new ones, and returns them.

`fit` is a `Posterior`, and `result` is its `check()`. `name` is that of a term, `group` picks one
group, and `axis` one axis of the data. `window` is the part to show, and `time` the moment of a map
in space and time.
"""

from gpcox.plots.effects import effect, when
from gpcox.plots.fit import convergence, covariance, kernel, padded
from gpcox.plots.maps import (
    choropleth,
    exceedance_map,
    mean_map,
    relative_risk_map,
    residual_map,
    uncertainty_map,
)
from gpcox.plots.series import (
    component,
    draws,
    exceedance,
    forecast,
    prior_draws,
    rate,
    trend,
    versus,
)
from gpcox.plots.validation import checks, dispersion, pairs, rescaling, residuals, zeros

__all__ = [
    "checks",
    "choropleth",
    "component",
    "convergence",
    "covariance",
    "dispersion",
    "draws",
    "effect",
    "exceedance",
    "exceedance_map",
    "forecast",
    "kernel",
    "mean_map",
    "padded",
    "pairs",
    "prior_draws",
    "rate",
    "relative_risk_map",
    "rescaling",
    "residual_map",
    "residuals",
    "trend",
    "uncertainty_map",
    "versus",
    "when",
    "zeros",
]
