"""Fit hundreds of ordinary models with known truth, and check every answer.

    python benchmarks/sweep.py [--first 0] [--cases 500] [--draws 200] [--budget 0.25] [--log FILE]

Nothing may crash. The 95% bands should cover the truth. Answers must agree with each other and
survive saving, and shuffling, rescaling or relabelling the inputs must change nothing.
`--budget` is the share of the usual limit on exact steps. A quarter suits 200 draws, which need a
quarter of the usual effective draws.
"""

import argparse
import json
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from worlds import View, World

import gpcox
from gpcox.backend import cores
from gpcox.backend.arrays import in_float64
from gpcox.inference import settings

OTHER_VIEW = View(stretch=37.0, shuffled=True, names="pqr")


def agree(first, second, what, tolerance=1e-4):
    np.testing.assert_allclose(first, second, tolerance, 1e-12 * np.max(second), err_msg=what)


def check_answers(world, fit):
    """Every way of asking must give the same numbers."""
    data, whole = fit.data, [(None, None)] * world.ndim
    expected, table = fit.expected_counts(), fit.to_frame()
    assert np.isfinite(expected).all() and np.isfinite(table["rate_high"]).all()
    agree(table["expected"].sum(), expected.mean(axis=0).sum(), "the table")
    if not fit.sources[0].observers:
        agree(fit.total().draws, expected[:, data.informative].sum(axis=1), "the total")
    if data.informative.all() and world.kind != "transects":
        agree(fit.total(whole).draws, fit.total().draws, "a window's total")
        effort = data.effort.sum() / (1 if data.weighted else data.rows)
        agree(fit.mean_rate().draws * effort, fit.total().draws, "the mean rate")
    point = data.frame.decode(
        data.centres[[data.informative.reshape(data.rows, -1).any(0).argmax()]]
    )
    parts = sum(
        fit.component(name, point, (data.groups or [None])[0]).draws for name in fit.components
    )
    agree(np.exp(parts), fit.rate(point, (data.groups or [None])[0]), "the components")
    if world.groups:
        agree(sum(fit.total(group=g).draws for g in data.groups), fit.total().draws, "the groups")
    for name in fit.model._specification.terms:
        assert np.isfinite(fit.effect(name).draws).all(), name
    answers = [expected, fit.rate(point), fit.mean_rate(whole).draws]
    if world.ndim == 1:
        middle = world.written(np.array([0.5]), View())[0]
        before, after = (None, middle), (middle, None)
        agree(
            fit.total(before).draws + fit.total(after).draws, fit.total(whole).draws, "the halves"
        )
        given = {name: 9.0 for name in ("slope", "smooth", "varying") if world.has(name)}
        if world.has("factor"):
            given["factor"] = 0 if world.kind == "events" else "a"
        future = fit.forecast(
            0.1 * np.ptp(data.window.bounds), covariates=given, exposure=1 if data.density else None
        )
        answers += [fit.ratio(before, after).draws, fit.peak().draws, future.expected.draws]
    assert all(np.isfinite(answer).all() for answer in answers)
    return answers


def check_saving(world, fit, answers):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit.nc"))
        again = gpcox.load(Path(folder, "fit.nc"))
    own_function = world.kind == "events" and any(
        map(world.has, ("exposure", "slope", "factor", "smooth"))
    )
    assert (again.model is None) == own_function
    if not own_function:
        agree(log_density(again.model), log_density(fit.model), "the saved model", 1e-9)
    again = gpcox.Posterior(
        **{**{k: getattr(again, k) for k in again.__dataclass_fields__}, "model": fit.model}
    )
    for first, second in zip(check_answers(world, again), answers):
        agree(first, second, "a saved answer", 1e-9)


@in_float64
def log_density(model):
    """The log likelihood at a few fixed values of the standardised unknowns, less its constant."""
    graph, rng = model._first.layout.model, np.random.default_rng(0)
    t = model._first.t + rng.normal(0, 0.5, (4, len(graph.priors)))
    latents = rng.normal(0, 0.3, (4, graph.traits.size))
    energy = graph.energy(graph.linearise(graph.amplitude(t, graph.spectra(t)) * latents)[0], t)
    return energy[1:] - energy[0]


def case(seed, draws=200):
    """The outcome for one world. It raises if anything disagrees."""
    world = World(seed)
    model, start = world.model(), time.process_time()
    fit = model.fit(draws=draws, progress=False)
    seconds, truth = time.process_time() - start, world.expected(fit.data)
    known = fit.data.informative & (truth > 0)
    low, high = np.quantile(fit.expected_counts()[:, known], [0.025, 0.975], axis=0)
    check_saving(world, fit, check_answers(world, fit))
    ours, theirs = log_density(model), log_density(world.model(OTHER_VIEW))
    np.testing.assert_allclose(theirs, ours, 1e-3, 1e-3 * abs(ours).max(), err_msg="another view")
    fit.evidence(), str(fit)
    return {
        "cover": float(((low <= truth[known]) & (truth[known] <= high)).mean()),
        "problems": fit.diagnostics.problems,
        "checks": fit.check().problems,
        "seconds": round(seconds, 2),
    }


def _guarded(seed, draws, budget):
    cores.CORES, settings.BUDGET = 1, budget
    warnings.filterwarnings("ignore", "The fit should not be trusted")
    row = {"seed": seed, "world": repr(World(seed))}
    try:
        return row | case(seed, draws)
    except Exception:
        return row | {"crash": traceback.format_exc(-4)}


def summary(rows):
    done = [row for row in rows if "crash" not in row]
    sound = [row for row in done if not row["problems"]]
    trusted = [row for row in sound if not row["checks"]]
    print(f"{len(rows)} cases, {len(rows) - len(done)} crashes or disagreements")
    for name, part in (("all", done), ("sound computation", sound), ("trusted", trusted)):
        print(
            f"{name}: {len(part)} cases, 95% bands cover {np.mean([r['cover'] for r in part]):.1%}"
        )
    seconds = np.quantile([row["seconds"] for row in done], [0.5, 0.9, 0.95, 1])
    print("CPU seconds a fit: median {:.1f}, 90% {:.0f}, 95% {:.0f}, most {:.0f}".format(*seconds))


if __name__ == "__main__":
    import joblib

    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("first", 0), ("cases", 500), ("draws", 200), ("workers", 2)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--budget", type=float, default=0.25)
    parser.add_argument("--log", type=Path, help="a file for one line of JSON a case")
    args = parser.parse_args()
    options = args.draws, args.budget * settings.BUDGET
    jobs = (joblib.delayed(_guarded)(args.first + i, *options) for i in range(args.cases))
    rows = []
    for row in joblib.Parallel(args.workers, return_as="generator_unordered", batch_size=1)(jobs):
        rows.append(row)
        if "crash" in row:
            print(f"Case {row['seed']}: {row['world']}\n{row['crash']}", flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(json.dumps(row), file=log)
    summary(rows)
