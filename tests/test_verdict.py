"""Each reason that the verdict can give, provoked; and the one headline."""

import warnings

import arviz as az
import numpy as np
import pytest
import references
import shapely
from conftest import ROOT

import gpcox
from gpcox import Counts, CoxProcess, Events
from gpcox import kernels as k
from gpcox.inference import adaptation, chains, convergence, methods, settings
from gpcox.posterior.diagnostics import Diagnostics, UntrustedFitWarning

EDGES = np.arange(61.0)
SMALL = Counts(np.random.default_rng(0).poisson(3 * np.exp(np.sin(EDGES[1:] / 5))), EDGES)
DENSE = references.model(references.read(ROOT / "tests" / "references", "dense"))


def refused(model, reason, **options):
    with pytest.warns(UntrustedFitWarning):
        fit = model.fit(**options)
    assert not fit.diagnostics.ok and "can be trusted" not in str(fit)
    assert any(reason in problem for problem in fit.diagnostics.problems), fit.diagnostics
    return fit


def test_converged_is_the_truth_at_any_limit(monkeypatch):
    monkeypatch.setattr(settings, "CONVERGED", 0.0)
    assert not refused(
        CoxProcess(SMALL), "Did not converge", max_iterations=50
    ).diagnostics.converged


@pytest.fixture
def crawling(monkeypatch):
    """Chains that barely move, and may neither retune nor run on."""
    for name, value in (("FIRST_LENGTH", 0.02), ("MOST_LENGTHENING", 1.0), ("LONGEST_RUN", 1)):
        monkeypatch.setattr(settings, name, value)


@pytest.mark.parametrize("reason", ["not settled", "of a parameter:", "of the rate", "tails"])
def test_chains_that_do_not_mix(reason, crawling):
    assert not refused(CoxProcess(SMALL), reason).diagnostics.converged


@pytest.mark.slow
def test_nuts_chains_that_disagree(monkeypatch):
    monkeypatch.setattr(adaptation, "after_step", lambda tuning, *_: tuning._replace(step=1e-4))
    monkeypatch.setattr(settings, "LONGEST_RUN", 1)
    monkeypatch.setattr(settings, "MOST_STEPS", 16)
    refused(CoxProcess(SMALL), "chains disagree", method="nuts", draws=100)


def test_a_coefficient_is_watched_where_the_rate_hides_it(monkeypatch):
    """Two covariates that are the same leave their difference to the prior, and out of the rate."""
    step = chains.Chains.step

    def frozen(self, *arguments):
        info, trace = step(self, *arguments)
        trace[:, 2] = np.arange(len(trace))
        return info, trace

    monkeypatch.setattr(chains.Chains, "step", frozen)
    monkeypatch.setattr(settings, "LONGEST_RUN", 1)
    monkeypatch.setattr(settings, "NARROW", 0)
    model = CoxProcess(SMALL, False, covariates={"a": EDGES[1:] % 2, "b": EDGES[1:] % 2})
    assert model._first.layout.model.traits.watched == (0, 1, 2)
    assert refused(model, "not settled").diagnostics.facts["rate_ess"] > 200


@pytest.mark.parametrize("method", ["mgvi", "nuts"])
def test_divergences(method, monkeypatch):
    monkeypatch.setattr(
        adaptation, "after_step", lambda tuning, *_: tuning._replace(step=2.5, length=9)
    )
    monkeypatch.setattr(settings, "LONGEST_RUN", 1)
    refused(
        CoxProcess(Counts([0, 0, 0, 1, 0], EDGES[:6]), k.Matern32(9.0, 1.0)),
        "diverged",
        method=method,
    )


def test_solves_that_do_not_finish(monkeypatch):
    def hurried(*arguments):
        monkeypatch.setattr(settings, "SOLVE_LIMIT", 1)
        monkeypatch.setattr(settings, "DRAW_TOLERANCE", 0.0)
        return methods.mgvi(*arguments)

    monkeypatch.setitem(gpcox.model.fitting.METHODS, "mgvi", hurried)
    refused(DENSE, "solves did not finish")


def test_a_grid_that_is_too_coarse_or_too_crowded(rng):
    bursts = (rng.uniform(1, 99, (12, 1)) + 0.05 * rng.normal(size=(12, 10))).ravel()
    refused(
        CoxProcess(Events(bursts, (0, 100)), k.Matern32(2.0, 0.5), bins=100, grain=1), "too coarse"
    )
    boxes = [shapely.box(i, 0, i + 1, 1) for i in range(4)] + [shapely.box(4, 0, 4.0001, 0.0001)]
    data = Counts.in_regions([30] * 5, boxes, exposure=np.ones(5))
    refused(CoxProcess(data, k.Matern52(0.1, 3.0)), "far smaller than a cell", method="map")


def test_a_step_whose_other_time_the_draws_miss(monkeypatch):
    monkeypatch.setattr(settings, "LEAPS", (False,))
    monkeypatch.setattr(settings, "LEAP_REACH", ((0.1, 1.0), (0.01, 0.1)))
    monkeypatch.setattr(settings, "LONGEST_RUN", 1)
    counts = np.repeat([100, 200, 100], 20)
    refused(
        CoxProcess(Counts(counts, EDGES), False, covariates={"step": gpcox.Step()}),
        "step could also",
    )


@pytest.mark.parametrize(
    "key",
    [
        *(
            "converged",
            "r_hat",
            "drift",
            "memory",
            "parameter_ess",
            "rate_ess",
            "tail_ess",
            "divergences",
        ),
        *("wrap_error", "resolution", "crowding", "missed_time"),
    ],
)
def test_nan_fails(key, coal):
    assert Diagnostics.judge("mgvi", (), (), coal.diagnostics.facts).ok
    assert not Diagnostics.judge("mgvi", (), (), coal.diagnostics.facts | {key: np.nan}).ok


def test_nan_in_a_trace_is_no_convergence(rng):
    trace = rng.normal(size=(8, 100, 4))
    trace[3, 50, 0] = np.nan
    with np.errstate(all="ignore"):
        assert not convergence.r_hat(trace, 2) <= settings.R_HAT
        assert not convergence.settled(convergence.drift(trace, trace, 2))


def test_figures_of_merit_against_arviz_and_closed_forms(rng):
    trace = rng.normal(size=(4, 4000, 2))
    for step in range(1, 4000):
        trace[:, step] += 0.5 * trace[:, step - 1]
    facts = convergence.measure(trace, 1)
    assert facts["parameter_ess"] == pytest.approx(float(az.ess(trace[..., 0])), rel=0.02)
    assert facts["rate_ess"] == pytest.approx(16_000 / 3, rel=0.12)
    trace[0, :, 0] *= 3  # only the folded R-hat sees this
    theirs = float(az.rhat(trace[..., 0]))
    assert theirs > 1.1 and convergence.r_hat(trace, 1) == pytest.approx(theirs, abs=0.01)
    before, after = rng.normal(size=(2, 256, 8, 3))
    assert convergence.settled(convergence.drift(before, after, 1))
    assert convergence.drift(before, after + 0.5, 1)["drift"] == pytest.approx(0.45, abs=0.07)


def test_the_gaussian_is_measured_before_it_is_used(monkeypatch):
    facts = DENSE.fit(draws=100).diagnostics.facts
    assert 0 < facts["field_error"] < 0.05 and "drift" not in facts
    monkeypatch.setattr(gpcox.inference.gaussian.Gaussian, "narrow", True)
    rough = Counts([0, 0, 1, 0, 9, 0, 0, 0] * 3, EDGES[:25])
    assert "drift" in CoxProcess(rough, k.Matern12(3.0, 1.0)).fit().diagnostics.facts


@pytest.mark.slow
def test_kept_draws_of_long_chains_share_one_tuning(monkeypatch):
    runs, extended = [], chains.Run.extended

    def watch(run, own, tuning, *arguments):
        runs.append([] if not run.traces else runs.pop())
        runs[-1].append(tuning)
        return extended(run, own, tuning, *arguments)

    monkeypatch.setattr(chains.Run, "extended", watch)
    CoxProcess(SMALL).fit("nuts", draws=100)
    assert len(runs[-1]) > 1 and all(tuning is runs[-1][0] for tuning in runs[-1])


def test_no_headline_trusts_a_fit_whose_checks_fail(rng, tmp_path):
    from gpcox.cli import report

    with warnings.catch_warnings(action="error"):
        fit = CoxProcess(Counts(rng.negative_binomial(2, 0.05, 60), EDGES), False).fit()
    assert fit.diagnostics.ok and not fit.check().ok
    printed = report.write(fit, tmp_path, report.Asked("table", []))
    page = (tmp_path / "report.html").read_text()
    for text in (str(fit), fit._repr_html_(), fit.verdict, printed, page):
        assert (
            "can be trusted" not in text and "should not be trusted" in text and "Poisson" in text
        )
    assert "can be trusted" not in str(fit.diagnostics)
