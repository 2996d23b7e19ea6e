"""Fit the rate of British coal-mining disasters, 1851 to 1962, and draw the figures."""

import argparse
from pathlib import Path

import arviz as az
import numpy as np
import numpyro.distributions as dist
from matplotlib.figure import Figure

import gpcox
from gpcox import plots


def tutorial_model(events: gpcox.Events) -> gpcox.CoxProcess:
    """The model of MGVI.jl's advanced tutorial. Its years of 365 days miss the last event."""
    days = (events.points - events.points[0]) / np.timedelta64(1, "D")
    years = 1851 + days / 365
    edges = np.arange(1851, 1963)
    data = gpcox.Counts(np.histogram(years, edges)[0], edges, unit="year")
    kernel = gpcox.kernels.SquaredExponential(
        scale=dist.LogNormal(-0.671026, 0.9), lengthscale=dist.LogNormal(2.155323, 1 / 15)
    )
    return gpcox.CoxProcess(data, kernel, intercept=0.0, grain=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="figures", help="folder for the figures")
    parser.add_argument("--tutorial", action="store_true", help="use MGVI.jl's tutorial model")
    args = parser.parse_args()

    events = gpcox.datasets.coal_mining()
    model = tutorial_model(events) if args.tutorial else gpcox.CoxProcess(events)
    posterior = model.fit()
    mode = model.fit(method="map")

    print(az.summary(posterior.to_arviz(), var_names=list(posterior.free), kind="stats"))
    print(posterior.verdict)
    change = 1890 if args.tutorial else "1890-01-01"
    print("Before 1890 against after,", posterior.ratio((None, change), (change, None)))

    figures = {
        "rate": lambda ax: plots.rate(posterior, ax, moving_average=9),
        "draws": lambda ax: plots.draws(posterior, ax),
        "prior_draws": lambda ax: plots.prior_draws(model, ax),
        "padded_grid": lambda ax: plots.padded(posterior, ax),
        "kernel": lambda ax: plots.kernel(posterior, ax),
        "covariance": lambda ax: plots.covariance(posterior, ax),
        "convergence": lambda ax: plots.convergence(posterior, ax),
        "mgvi_vs_map": lambda ax: plots.versus(posterior, mode, ax),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for name, draw in figures.items():
        figure = Figure(
            figsize=(5.4, 4.2) if name == "covariance" else (8, 3.8), layout="constrained"
        )
        draw(figure.subplots())
        figure.savefig(args.out / f"{name}.png", dpi=150)
    print(f"Wrote {len(figures)} figures to {args.out}")


if __name__ == "__main__":
    main()
