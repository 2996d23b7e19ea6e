"""ArviZ's functions, called as a user would, with no arguments that could hide a fault."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import gpcox
from gpcox import Counts, CoxProcess, kernels

LATER = int(az.__version__.split(".")[0]) >= 1


def test_the_summary_is_short_and_has_every_diagnostic(coal):
    data = coal.to_arviz()
    table = az.summary(data).astype(float)
    assert set(table.index) == {"scale", "lengthscale", "intercept"}
    assert table["r_hat"].max() < 1.03 and table["ess_bulk"].min() > 300
    assert data["sample_stats"]["diverging"].shape == (4, 250)


def test_the_prior_is_there_for_sensitivity(rng):
    kernel = kernels.Matern32(dist.Exponential(2.0), 9.0)
    model = CoxProcess(
        Counts(rng.poisson(5, 40), np.arange(41)), kernel, intercept=dist.Normal(0, 0.1)
    )
    fit = model.fit(draws=400)
    data = fit.to_arviz()
    for name, law in (("scale", stats.expon(scale=0.5)), ("intercept", stats.norm(0, 0.1))):
        exact = law.logpdf(fit.parameters[name])
        np.testing.assert_allclose(np.ravel(data["log_prior"][name]), exact, atol=0.01)
    if LATER:
        assert az.psense_summary(data)["prior"]["intercept"] > 0.05
    else:
        assert az.psens(data, component="prior")["intercept"] > 0.05


@pytest.mark.filterwarnings("error::UserWarning")
def test_leave_one_out_agrees_with_refits_where_each_bin_sets_its_own_rate(rng):
    counts = rng.poisson(2000 * np.exp(np.sin(np.arange(50) / 5) + rng.normal(0, 0.1, 50)))
    model = CoxProcess(Counts(counts, np.arange(51)), kernels.Matern32())
    loo = az.loo(model.fit().to_arviz(), pointwise=True)
    folds = np.where(np.arange(50) % 7 == 3, np.arange(50), np.nan)
    refits = gpcox.cross_validate(model, folds, draws=2000)["log_score"]
    ours = np.asarray(loo.elpd_i if LATER else loo.loo_i)[3::7]
    assert np.max(loo.pareto_k) < 0.7
    np.testing.assert_allclose(ours, refits, atol=0.3)
