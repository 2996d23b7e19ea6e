"""Score models on data that they have not seen. Scores belong to bins, not to the grid."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpcox.data.counts import Counts
from gpcox.model import guesses
from gpcox.model.process import CoxProcess
from gpcox.posterior import refits
from gpcox.posterior.tables import places


def _blocks(x: np.ndarray, count: int) -> np.ndarray:
    """Labels that cut points (n, d) into `count` compact blocks of about equal size."""
    if count == 1:
        return np.zeros(len(x), int)
    order = np.argsort(x[:, np.ptp(x, axis=0).argmax()], kind="stable")
    half, labels = count // 2, np.empty(len(x), int)
    first, second = np.split(order, [len(x) * half // count])
    labels[first], labels[second] = _blocks(x[first], half), half + _blocks(x[second], count - half)
    return labels


def _folds(data: Counts, count: int) -> np.ndarray:
    """Blocks if neighbouring bins are alike, since a bin's neighbours would give it away."""
    watched = data.observed.reshape(data.rows, -1).sum(axis=0) > 0
    if not 2 <= count <= watched.sum():
        raise ValueError(f"folds={count} must lie between 2 and the number of observed bins.")
    if data.regions is None and guesses.correlation(data) is None:
        return np.random.default_rng(0).permutation(data.counts.size).reshape(data.shape) % count
    x, labels = data.centres[watched], np.zeros(len(watched))
    if data.frame.time is not None and x.shape[1] > 1:  # time and space have no common unit
        x = x / np.maximum(np.ptp(x, axis=0), 1e-300)
    labels[watched] = _blocks(x, count)
    return np.broadcast_to(labels.reshape(data.bin_shape), data.shape)


def cross_validate(model: CoxProcess, folds: Any = 10, **options: Any) -> Any:
    """Hold out each fold of bins in turn. Returns a table with each bin's `log_score`.

    `folds` is their number, or a label per bin (NaN for bins that are never held out). Given a
    number, the folds are compact blocks if neighbouring bins are alike, and otherwise random. The
    score is the log posterior predictive probability of the bin's count: higher is better.
    `options` go to `fit`. `model` is a `CoxProcess` or its fit.
    """
    import pandas as pd

    data = model.data
    if isinstance(folds, numbers.Integral):
        folds = _folds(data, int(folds))
    else:
        folds = data.per_bin("folds", folds)
    folds = np.where(data.observed, folds, np.nan)
    scores = np.full(data.shape, np.nan)
    for fold in np.unique(folds[~np.isnan(folds)]):
        scores[folds == fold] = refits.held_out(model, folds == fold, options)[2]
    values = {"fold": folds, "observed": data.counts, "log_score": scores}
    table = pd.DataFrame(places(data) | {key: value.ravel() for key, value in values.items()})
    return table.dropna(subset="fold").astype({"fold": int, "observed": int})


def compare(models: Mapping[str, Any], folds: Any = 5, **options: Any) -> Any:
    """Rank models, or their fits, by `cross_validate` on the same folds, the best first.

    `difference` is the total log score less the best one's, and `se` is its standard error, from
    the scatter between the folds. `options` go to `cross_validate`.
    """
    import pandas as pd

    named = {name: getattr(model, "model", model) for name, model in models.items()}
    for name, model in named.items():
        if not isinstance(model, CoxProcess):
            raise TypeError(f"{name!r} holds no model that can be refitted. Give its CoxProcess.")
        mine, first = model.data, next(iter(named.values())).data
        same = np.array_equal(mine.counts, first.counts, equal_nan=True)
        if not (same and all(map(np.array_equal, mine.cuts, first.cuts))):
            raise ValueError(
                f"{name!r} is a model of different data, {mine!r}, so its score cannot be "
                "compared. Give every model the same counts in the same bins."
            )
    tables = {name: cross_validate(model, folds, **options) for name, model in named.items()}
    scores = pd.DataFrame({n: t.groupby("fold")["log_score"].sum() for n, t in tables.items()})
    gaps = scores.sub(scores[scores.sum().idxmax()], axis=0)
    table = {
        "log_score": scores.sum(),
        "difference": gaps.sum(),
        "se": gaps.std() * len(gaps) ** 0.5,
    }
    return pd.DataFrame(table).sort_values("log_score", ascending=False)
