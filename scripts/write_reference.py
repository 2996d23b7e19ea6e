"""Write docs/reference.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpcox
from gpcox.model.backtest import Backtest
from gpcox.posterior.future import Forecast

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
# The members that users may rely on. The others serve the package itself.
MEMBERS = {
    "Events": "bin points",
    "Counts": "in_regions on_transects edges",
    "CoxProcess": "fit found data prior simulate with_data whitened",
    "Posterior": "verdict problems check evidence summary to_frame to_xarray to_arviz by_group "
    "by_region to_geopandas to_raster save_map rate curve expected_counts predictive_counts total "
    "mean_rate ratio exceedance relative_risk components component effect when trend lasting "
    "growth_rate doubling_time slope peak season_peak forecast nowcast alarms update "
    "simulate_events background background_probability score of unit plot save",
    "Estimate": "interval probability percent to_frame to_xarray",
    "Forecast": "total to_frame",
    "Backtest": "summary",
    "SpectralGP": "__call__ parameters integrate observe audit",
    "MGVI": "run get_samples init update",
}
SECTIONS = {
    "Data": "read Events Counts datasets.coal_mining",
    "Models": "CoxProcess fit_many compare cross_validate backtest Backtest",
    "Terms": "Slope Factor Smooth Step Season Holidays Varying RegionEffect GP Triggering Term",
    "Observations": "Noise Outliers ZeroInflated Background Delay Detection Likelihood Observer "
    "Several",
    "Results": "Posterior Estimate Forecast load",
    "NumPyro": "SpectralGP MGVI JointMGVI",
    "Exact GPs": "exact.Regression exact.LatentModel",
    "Figures": " ".join(f"plots.{name}" for name in gpcox.plots.__all__),
}


def entries(section: str) -> Iterator[tuple[str, Any]]:
    for name in SECTIONS[section].split():
        thing: Any = {"Forecast": Forecast, "Backtest": Backtest}.get(name, gpcox)
        for part in name.split(".") if thing is gpcox else ():
            thing = getattr(thing, part)
        yield name, thing
        for member in MEMBERS.get(name, "").split():
            yield f"{name}.{member}", getattr(thing, member)


def arguments(thing: Any) -> list[inspect.Parameter] | None:
    """None for a property, or for a class that only the package makes."""
    if not callable(thing) or thing in (gpcox.Posterior, Forecast, Backtest):
        return None
    own = inspect.signature(thing).parameters.values()
    return [p.replace(annotation=p.empty) for p in own if p.name != "self"]


def page() -> str:
    lines = [
        "# Reference\n\nBuilt from the docstrings by `python scripts/write_reference.py`. The "
        "[kernels](kernels.md) and the\n[defaults and limits](defaults.md) have their own pages."
    ]
    for section in SECTIONS:
        lines.append(f"## {section}")
        lines += [inspect.getdoc(gpcox.plots)] * (section == "Figures")
        for name, thing in entries(section):
            given = arguments(thing)
            call = name + ("" if given is None else str(inspect.Signature(given)))
            text, _, listed = (inspect.getdoc(thing) or "").partition("Args:\n")
            text += re.sub(r"(?m)^    ([\w, ]+):", r"- `\1`:", listed).replace("\n    ", "\n")
            member = name.rpartition(".")[0] in MEMBERS
            lines.append(f"**`{call}`**" if member else f"### {name}\n\n`{call}`")
            lines.append(text)
    return "\n\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
