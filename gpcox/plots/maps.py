"""Maps of the first two axes. Data in space and time are shown at one `time`, or averaged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from gpcox.data import labels
from gpcox.data.windows import Window, mesh
from gpcox.plots.style import INK, canvas, label, plain_ratios, text
from gpcox.posterior.answers import Answers

SIDE = 250  # points along an axis, at most


class Survey(NamedTuple):
    window: Window
    edges: list[np.ndarray]  # in model coordinates
    values: np.ndarray


def _paint(fit: Answers, ax: Any, survey: Survey, title: str, **style: Any) -> Any:
    """Colour the rectangles between a survey's edges."""
    frame, (window, edges, values) = fit.data.frame, survey
    polygon, ((left, right), (bottom, top)) = window.polygon, window.bounds[:2]
    polar = _polar(fit)
    square = frame.time not in (0, 1)
    height = np.clip((top - bottom) / (right - left), 0.3, 1.2) if square else 0.6
    ax = canvas(ax, (7.0, 0.8 + 5.3 * height))

    def shown(xy: np.ndarray) -> list[Any]:
        xy = xy if polar else frame.project(xy, True)
        return [a.decode(c, clock=True) for a, c in zip(frame.axes, xy.T)]

    x, y = (c.reshape(len(edges[0]), -1) for c in shown(mesh(edges)))
    image = ax.pcolormesh(x, y, values, rasterized=True, **style)
    if polygon is not None:
        import shapely
        from matplotlib.path import Path

        def outline(shape: Any) -> list[np.ndarray]:
            rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(shape)))
            return [np.column_stack(shown(np.array(ring.coords))) for ring in rings]

        border: Any = Path.make_compound_path(*map(Path, outline(polygon)))
        image.set_clip_path(border, ax.transData)
        for ring in outline(
            np.array([*(fit.data.regions or filter(None, [fit.data.window.polygon])), polygon])
        ):
            ax.plot(*ring.T, color=INK, lw=0.4)
        (left, bottom), (right, top) = border.vertices.min(axis=0), border.vertices.max(axis=0)
        ax.set(xlim=(left, right), ylim=(bottom, top))
    return _framed(fit, ax, image, title)


def _polar(fit: Answers) -> bool:
    """Round a pole, degrees would tear the map, so it is drawn in km."""
    frame = fit.data.frame
    if frame.centre is None or frame.cylinder:
        return False
    pole = frame.project(np.array([[0, np.copysign(90, frame.centre[1])]]))[0]
    return all(low < x < high for x, (low, high) in zip(pole, fit.data.window.bounds))


def _framed(fit: Answers, ax: Any, image: Any, title: str) -> Any:
    frame = fit.data.frame
    if _polar(fit):
        ax.set(xlabel="km", ylabel="km", aspect="equal")
    elif frame.centre is not None:
        names = [text(axis.name) for axis in frame.axes[:2]]
        ax.set(xlabel=names[0], ylabel=names[1], aspect=1 / np.cos(np.radians(frame.centre[1])))
    else:
        ax.set(xlabel=label(frame.axes[0]), ylabel=label(frame.axes[1]))
        ax.set_aspect("equal" if frame.time not in (0, 1) else "auto")
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.03, 1)), label=text(title))
    if isinstance(image.norm, LogNorm) and np.divide(*image.get_clim()) > 1 / 300:
        plain_ratios(bar.ax.yaxis)
    return ax


def _about_one(values: np.ndarray) -> dict[str, Any]:
    reach = np.exp(np.nanmax(abs(np.log(values))) + 1e-6)
    return {"cmap": "RdBu_r", "norm": LogNorm(1 / reach, reach)}


def _scale(fit: Answers, values: np.ndarray) -> dict[str, Any]:
    if fit.data.relative:
        return _about_one(values)
    wide = np.nanmax(values) > 30 * np.nanquantile(values, 0.1)
    return {
        "cmap": "viridis",
        "norm": (LogNorm if wide else Normalize)(np.nanmin(values), np.nanmax(values)),
    }


def choropleth(fit: Any, ax: Any = None, *, show: str = "risk", group: Any = None) -> Any:
    """Each region coloured by the column `show` of `by_region`: "risk" or "exceedance", say."""
    import shapely
    from matplotlib.collections import PathCollection
    from matplotlib.path import Path

    from gpcox.data import polygons

    table, ax = fit.by_region(group=group), canvas(ax, (7.0, 5.5))
    values = table.iloc[:, labels.find(list(table), show, "column")].to_numpy()
    shapes = np.array(fit.data.regions)
    shapes = shapely.orient_polygons(
        shapes if _polar(fit) else polygons.project(shapes, fit.data.frame, True)
    )
    rings = (shapely.get_rings(shapely.get_parts(shape)) for shape in shapes)
    paths = [Path.make_compound_path(*(Path(np.array(r.coords)) for r in own)) for own in rings]
    style = _about_one(values) if show.startswith("risk") else {"cmap": "viridis"}
    style = {"cmap": "Reds", "norm": Normalize(0, 1)} if show == "exceedance" else style
    image = ax.add_collection(PathCollection(paths, array=values, edgecolor=INK, lw=0.2, **style))
    left, bottom, right, top = shapely.total_bounds(shapes)
    ax.set(xlim=(left, right), ylim=(bottom, top))
    titles = {"risk": "relative risk", "exceedance": "P(relative risk > 1)", "rate": fit.unit}
    return _framed(fit, ax, image, titles.get(show, show))


def _survey(
    fit: Answers,
    window: Any,
    time: Any,
    sample: Callable[[Any], Any],
    summary: Callable[[Any], Any],
) -> Survey:
    """`summary` of the draws that `sample` gives, in rectangles over a window."""
    region, frame = fit.data.window if window is None else fit.region(window), fit.data.frame
    bounds = region.bounds
    if len(bounds) not in (2, 3):
        raise ValueError(f"A map needs two or three axes, not {len(bounds)}. Use plots.rate.")
    edges = [
        e[np.unique(np.linspace(0, len(e) - 1, SIDE).round().astype(int))]
        for e in fit.grid.covering(bounds)[0].edges[:2]
    ]
    axes = [np.clip((e[1:] + e[:-1]) / 2, *b) for e, b in zip(edges, bounds)]
    inside = region.measure([*edges, *(np.array(b) for b in bounds[2:])]).ravel() > 0
    if len(bounds) == 3:
        times = fit.grid.covering(bounds)[1][2]
        axes.append(
            times[:: 1 + len(times) // 24] if time is None else frame.axes[2].encode([time])
        )
    depth = len(axes[2]) if len(axes) == 3 else 1
    x, values = mesh(axes)[inside.repeat(depth)], np.full(len(inside), np.nan)
    step = depth * max(1, 30_000_000 // (fit.draws * depth * fit.data.rows))
    blocks = (
        sample(x[i : i + step]).reshape(fit.draws, -1, depth).mean(2)
        for i in range(0, len(x), step)
    )
    values[inside] = np.concatenate([summary(block) for block in blocks])
    return Survey(region, edges, values.reshape(len(axes[0]), -1))


def mean_map(
    fit: Answers,
    ax: Any = None,
    *,
    group: Any = None,
    time: Any = None,
    window: Any = None,
    points: bool = True,
) -> Any:
    """The posterior mean of the rate, with the events as `points` if they are few enough.

    All times of one map share a scale.
    """

    title, fit = "background: " * (fit.cascade is not None) + fit.unit, fit.background

    def surveyed(group: Any, time: Any) -> Survey:
        return _survey(fit, window, time, lambda x: fit.rate_at(x, group), lambda r: r.mean(axis=0))

    survey, axis = surveyed(group, time), fit.data.frame.axes[-1]
    times = [] if time is None else axis.decode(np.linspace(*fit.data.window.bounds[-1], 5))
    others = [surveyed(group, own).values for own in times]
    ax = _paint(fit, ax, survey, title, **_scale(fit, np.array(others or [survey.values])))
    if points and fit.events is not None and len(fit.grid.shape) == 2:
        x = fit.events.x if group is None else fit.events.x[fit.events.member == fit.row(group)]
        if len(x) <= 5000:
            size = 6 if len(x) < 300 else 1.5
            x = x if _polar(fit) else fit.data.frame.project(x, inverse=True)
            shown = (a.decode(own, clock=True) for a, own in zip(fit.data.frame.axes, x.T))
            ax.scatter(*shown, size, "white", lw=0, alpha=0.8)
    return ax


def uncertainty_map(
    fit: Answers, ax: Any = None, *, group: Any = None, time: Any = None, window: Any = None
) -> Any:
    """The posterior sd of the log rate, which is about the rate's relative error."""
    fit = fit.background
    survey = _survey(fit, window, time, lambda x: fit.rate_at(x, group), lambda r: np.log(r).std(0))
    return _paint(fit, ax, survey, "sd of the log rate", cmap="magma")


def exceedance_map(
    fit: Answers,
    level: float,
    ax: Any = None,
    *,
    group: Any = None,
    time: Any = None,
    window: Any = None,
) -> Any:
    """The probability that the rate is above `level`."""
    survey = _survey(
        fit, window, time, lambda x: fit.rate_at(x, group), lambda r: (r > level).mean(0)
    )
    return _paint(fit, ax, survey, f"P(rate > {level:g})", cmap="Reds", vmin=0, vmax=1)


def relative_risk_map(
    fit: Answers,
    group: Any,
    reference: Any,
    ax: Any = None,
    *,
    time: Any = None,
    window: Any = None,
) -> Any:
    """The rate of one `group` over that of the `reference` group."""

    def log_ratio(x: np.ndarray) -> np.ndarray:
        return np.log(fit.rate_at(x, group) / fit.rate_at(x, reference))

    return ratio_map(fit, ax, f"{group} over {reference}", log_ratio, time, window)


def ratio_map(
    fit: Answers, ax: Any, title: str, log_ratio: Any, time: Any = None, window: Any = None
) -> Any:
    """A ratio's geometric mean, in colours that are white at 1."""
    survey = _survey(fit, window, time, log_ratio, lambda values: np.exp(values.mean(0)))
    return _paint(fit, ax, survey, title, **_about_one(survey.values))


def component_map(fit: Answers, name: str, ax: Any, group: Any) -> Any:
    survey = _survey(
        fit, None, None, lambda x: fit.component_at(name, x, group), lambda v: v.mean(0)
    )
    reach = np.nanmax(abs(survey.values))
    return _paint(fit, ax, survey, f"{name}: log rate", cmap="RdBu_r", vmin=-reach, vmax=reach)


def residual_map(fit: Answers, checks: Any, ax: Any = None) -> Any:
    """Observed less expected counts, smoothed, in standard deviations of the smoothed noise.

    `checks` is what `fit.check()` gave.
    """
    from scipy.ndimage import gaussian_filter

    data = fit.data
    edges = [np.linspace(cuts[0], cuts[-1], 97) for cuts in data.cuts[:2]]
    x = np.tile(data.centres[:, :2], (data.rows, 1)).T
    seen = data.observed.ravel()
    width = max(3.0, 60 / np.sqrt(len(np.unique(x, axis=1).T)))
    residual, variance = (
        gaussian_filter(
            np.histogram2d(x[0, seen], x[1, seen], edges, weights=a.ravel()[seen])[0],
            w,
            mode="constant",
        )
        for a, w in ((checks.residuals, width), (checks.variances, width / np.sqrt(2)))
    )
    # The square of a Gaussian filter is a narrower one, over 4 pi width^2.
    values = residual / np.sqrt(np.where(variance > 0, variance, np.nan) / (4 * np.pi * width**2))
    return _paint(
        fit,
        ax,
        Survey(data.window, edges, values),
        "smoothed residual (sd)",
        cmap="RdBu_r",
        vmin=-3,
        vmax=3,
    )
