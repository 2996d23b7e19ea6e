"""An interactive window in which to see what a kernel and its parameters mean."""

import warnings
from typing import Any

import numpy as np
from matplotlib.widgets import Button, RadioButtons, Slider

from gpcox import kernels
from gpcox.data.counts import Counts
from gpcox.exact import Regression
from gpcox.model.process import CoxProcess
from gpcox.plots.style import BLUE, INK, LEVELS, bands

KERNELS = {
    "Matern32": {},
    "SquaredExponential": {},
    "Matern12": {},
    "Matern52": {},
    "RationalQuadratic": {"alpha": 2.0},
    "Periodic": {"period": 3.0},
}
SLIDERS = {"scale": (0.1, 3.0, 1.0), "lengthscale": (0.2, 5.0, 1.0), "noise": (0.01, 2.0, 0.2)}
EDGES = np.linspace(0, 10, 101)
REACH = 12  # pixels within which a click takes hold of a point


class Playground:
    """Click to add a point, drag to move one, and right-click to remove one."""

    def __init__(self, figure: Any) -> None:
        self.figure, self.ax = figure, figure.add_axes((0.28, 0.28, 0.69, 0.64))
        self.ax.set(xlim=EDGES[[0, -1]], title="click: add    drag: move    right-click: remove")
        self.points: dict[str, list[Any]] = {"measurements": [], "events": []}
        self.held: int | None = None
        self.mode = RadioButtons(figure.add_axes((0.02, 0.78, 0.19, 0.14)), list(self.points))
        self.family = RadioButtons(figure.add_axes((0.02, 0.36, 0.19, 0.38)), list(KERNELS))
        self.button = Button(figure.add_axes((0.02, 0.1, 0.19, 0.08)), "maximise likelihood")
        self.sliders = {}
        for row, (name, limits) in enumerate(SLIDERS.items()):
            track, (low, high, value) = (
                figure.add_axes((0.34, 0.16 - 0.05 * row, 0.55, 0.04)),
                limits,
            )
            self.sliders[name] = Slider(track, name, low, high, valinit=value, valfmt="%.2f")
            self.sliders[name].on_changed(self.redraw)
        self.mode.on_clicked(self.redraw)
        self.family.on_clicked(self.redraw)
        self.button.on_clicked(self.maximise)
        figure.canvas.mpl_connect("button_press_event", self._press)
        figure.canvas.mpl_connect("motion_notify_event", self._drag)
        figure.canvas.mpl_connect("button_release_event", lambda _: setattr(self, "held", None))
        self.redraw()

    @property
    def _events(self) -> bool:
        return self.mode.value_selected == "events"

    @property
    def _current(self) -> list[Any]:
        return self.points[self.mode.value_selected]

    def _model(self, free: bool = False) -> Any:
        values = {name: None if free else slider.val for name, slider in self.sliders.items()}
        family, (x, y) = self.family.value_selected, np.reshape(self._current, (-1, 2)).T
        kernel = getattr(kernels, family)(values["scale"], values["lengthscale"], **KERNELS[family])
        if not self._events:
            return Regression(kernel, x, y, values["noise"])
        # A fixed grid keeps every array's shape, so that no click compiles anything.
        return CoxProcess(Counts(np.histogram(x, EDGES)[0], EDGES), kernel, grain=1, padding=15)

    def _fit(self, model: CoxProcess) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return model.fit(draws=256, progress=False)

    def redraw(self, _: Any = None) -> None:
        for artist in [*self.ax.lines, *self.ax.collections]:
            artist.remove()
        x, model = np.linspace(0, 10, 300), self._model()
        if self._events:
            top = bands(self.ax, x, self._fit(model).rate(x), LEVELS[:2])
            self.ax.set(ylim=(0, 1.1 * top.max()), ylabel="rate")
        else:
            mean, sd = model.predict(x)
            self.ax.plot(x, mean, color=BLUE)
            for width in (1, 2):
                self.ax.fill_between(
                    x, mean - width * sd, mean + width * sd, color=BLUE, alpha=0.2, lw=0
                )
            self.ax.set(ylim=(-4, 4), ylabel="value")
        self.ax.plot(*self._shown().T, "o", color=INK, clip_on=False)
        self.sliders["noise"].ax.set_visible(not self._events)
        self.figure.canvas.draw_idle()

    def maximise(self, _: Any = None) -> None:
        """Move the sliders to the best values. For events, these are the posterior medians."""
        model = self._model(free=True)
        values = (self._fit(model) if self._events else model).parameters
        for name in self.sliders.keys() & values.keys():
            slider = self.sliders[name]
            slider.eventson = False
            slider.set_val(np.clip(np.median(values[name]), slider.valmin, slider.valmax))
            slider.eventson = True
        self.redraw()

    def _shown(self) -> np.ndarray:
        """Events have no height, so they sit on the axis."""
        return np.reshape(self._current, (-1, 2)) * (1, not self._events)

    def _press(self, event: Any) -> None:
        if event.inaxes is not self.ax or self.figure.canvas.widgetlock.locked():
            return
        distance = np.hypot(*(self.ax.transData.transform(self._shown()) - (event.x, event.y)).T)
        near = int(distance.argmin()) if (distance < REACH).any() else None
        if event.button == 3 and near is not None:
            del self._current[near]
        elif event.button == 1:
            self.held = len(self._current) if near is None else near
            if near is None:
                self._current.append((event.xdata, event.ydata))
        self.redraw()

    def _drag(self, event: Any) -> None:
        if self.held is not None and event.inaxes is self.ax:
            self._current[self.held] = (event.xdata, event.ydata)
            self.redraw()
