"""The questions whose answers a format 1 file must keep. `fixtures/format1.zip` holds both."""

import numpy as np


def answers(fit):
    frame, (low, high) = fit.data.frame, np.array(fit.data.window.bounds).T
    known = {name: 0.5 for name in ("bins", "cells") if name in fit.parameters}
    inside, beyond = (
        frame.decode(low + (high - low) * np.array(shares)[:, None])
        for shares in ([0.31, 0.52, 0.77], [1.02, 1.4, 9.0])
    )
    table = fit.to_frame()
    result = {
        "expected": fit.expected_counts(),
        "inside": fit.rate(inside),
        "beyond": fit.rate(beyond, covariates=known),
        "total": fit.total().draws,
        "band": table[["rate_low", "rate_high"]].to_numpy(),
        "replicas": fit.predictive_counts(),
    }
    result |= {f"parameter {name}": values for name, values in fit.parameters.items()}
    group = (fit.data.groups or [None])[-1]
    result |= {f"part {name}": fit.component(name, inside, group).draws for name in fit.components}
    if frame.time is not None:
        future = fit.forecast(0.3 * (high - low)[frame.time], covariates=known)
        result |= {"forecast": future.expected.draws, "forecast counts": future.counts.draws}
    return result
