"""Time gpcox beside NIFTy.re and NumPyro's NUTS, each job in a fresh process with no disk cache.

python benchmarks/speed.py REFERENCE_FOLDER [SECTION ...] [--figure FILE]
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import references
import simulate

HERE = Path(__file__).parent


def run(*command):
    """The seconds that a command takes, and what it prints."""
    environment, start = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


@functools.cache
def job(name, *arguments):
    output = run(sys.executable, HERE / "jobs.py", name, args.folder, *arguments)[1]
    return json.loads(output.splitlines()[-1])


def write(name, **columns):
    path, table = Path(scratch, name), np.column_stack([*columns.values()])
    np.savetxt(path, table, "%.10g", ",", header=",".join(columns), comments="")
    return path


def table(*columns):
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def cost(result):
    return f"{result['seconds']:.1f} s, {result['GB']:.1f} GB"


def quality(result):
    low, high = result["scale"]
    return f"{low:.2f} to {high:.2f}; {result['error']:.3f}, {result['cover']:.0%}"


def mgcv(name):
    if not shutil.which("Rscript"):
        return "no R"
    counts = np.array(references.read(args.folder, name)["counts"])
    axes = dict(zip("xy", np.indices(counts.shape).reshape(counts.ndim, -1)))
    path = write("bins.csv", count=counts.ravel(), **axes)
    sizes = (-1, min(counts.size // 2, 250 if counts.ndim == 1 else 400))
    return ", ".join(f"{run('Rscript', HERE / 'mgcv.R', path, str(k))[0]:.1f} s" for k in sizes)


def small():
    table("problem", "gpcox", "NIFTy.re", "NUTS", "gain", "mgcv")
    for name in references.NAMES:
        runs = [job("cold", name, tool) for tool in ("gpcox", "nifty", "nuts")]
        cells = [f"{cost(r)}; {r['mean error']:.2f}, {r['width']:.2f}" for r in runs]
        gain = min(r["seconds"] for r in runs[1:]) / runs[0]["seconds"]
        row(name, *cells, f"{gain:.1f}x", mgcv(name))


def large():
    table("bins", "gpcox", "its accuracy", "NIFTy.re", "its accuracy", "gain", "true scale held")
    for name in ("65,536", "256 x 256", "512 x 512"):
        ours, peer = job("cold", name, "gpcox"), job("cold", name, "nifty")
        gain, held = f"{peer['seconds'] / ours['seconds']:.0f}x", f"{job('recovery', name)} of 20"
        row(name, cost(ours), quality(ours), cost(peer), quality(peer), gain, held)


def scaling():
    from matplotlib.figure import Figure

    table("bins", "gpcox", "its accuracy", "µs a cell", "transforms a draw", "share in FFTs")
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for label, names in {
        "1-D": ("65,536", "262,144", "1,048,576"),
        "2-D": ("256 x 256", "512 x 512", "1024 x 1024"),
        "3-D": ("32 x 32 x 64", "64 x 64 x 64", "128 x 128 x 64"),
    }.items():
        runs = [job("cold", name, "gpcox") for name in names]
        for name, r in zip(names, runs):
            each, (count, share) = 1e6 * r["seconds"] / r["cells"], job("transforms", name)
            row(name, cost(r), quality(r), f"{each:.0f}", f"{count:.0f}", f"{share:.0%}")
        ax.loglog([r["cells"] for r in runs], [r["seconds"] for r in runs], "o-", label=label)
    cells = [r["cells"] for r in runs]
    ax.loglog(cells, np.divide(cells, 5e4), ":", color="grey", label="in proportion to the bins")
    ax.set(xlabel="bins", ylabel="seconds for 100 draws, imports included")
    ax.set_xticks(cells, [f"{n:,}" for n in cells])
    ax.set_yticks([1, 3, 10, 30, 100])
    ax.minorticks_off()
    ax.yaxis.set_major_formatter("{x:g}")
    ax.legend(frameon=False)
    if args.figure:
        figure.savefig(args.figure, dpi=110)


def warm():
    result, memory = job("warm", str(args.series))
    table("way", "seconds a series", "gain on NUTS")
    for way, seconds in result.items():
        row(way, f"{seconds:.2f}", f"{result['nuts'] / seconds:.0f}x")
    print(f"\nThe {args.series:,} fits take {memory:.1f} GB.")


def features():
    cases = [(factor, kind) for factor in (1, 10) for kind in ("smooth", "rough")]
    runs = [job("features", str(factor), kind) for factor, kind in cases]
    table("seconds", *(f"{500 * factor:,} bins, {kind}" for factor, kind in cases))
    for name in runs[0]:
        row(name, *(r[name] for r in runs))


def commands():
    rng, fit = np.random.default_rng(0), (sys.executable, "-m", "gpcox", "fit")
    table("command, figures included", "seconds")
    script = (sys.executable, HERE.parent / "scripts" / "fit_coal.py")
    row("`scripts/fit_coal.py`", f"{run(*script, '--out', Path(scratch, 'coal'))[0]:.1f}")
    for shape, size in (((1000,), 10_000), ((1000,), 1_000_000), ((100, 100), 3000)):
        rate = np.exp(simulate.field(shape, shape[0] / 10, rng)).ravel()
        cells = np.unravel_index(rng.choice(len(rate), size, p=rate / rate.sum()), shape)
        names = ["time"] if len(shape) == 1 else ["x", "y"]
        path = write("events.csv", **dict(zip(names, cells + rng.random(np.shape(cells)))))
        flags = [part for name in names for part in (f"--{name}", name)]
        seconds = run(*fit, path, *flags, "--out", Path(scratch, "results"))[0]
        row(f"`gpcox fit`, {size:,} events in {len(shape)}-D", f"{seconds:.1f}")


def nuts():
    table("problem", 'method="nuts"', "plain NUTS", "gain")
    for name in references.NAMES:
        runs = (job("cold", name, tool) for tool in ("gpcox-nuts", "nuts"))
        ours, peer = (run["ess"] / run["seconds"] for run in runs)
        row(name, f"{ours:.0f}", f"{peer:.1f}", f"{ours / peer:.1f}x")


def component():
    table("grid", "length scale", "SpectralGP", "HSGP's basis", "HSGP", "with its basis stored")
    for shape, length in (("[4096]", "20"), ("[4096]", "5"), ("[64, 64]", "4")):
        r = job("gradient", shape, length)
        peers = [f"{1e3 * r[k]:.2f} ms, {r[k] / r['gpcox']:.1f}x" for k in ("hsgp", "stored")]
        grid = " x ".join(map(str, json.loads(shape)))
        row(grid, length, f"{1e3 * r['gpcox']:.2f} ms", str(r["basis"]), *peers)


def exact():
    table("tool", "seconds", "log marginal likelihood")
    for tool, (seconds, value) in job("regression").items():
        row(tool, f"{seconds:.1f}", f"{value:.3f}")


SECTIONS = {
    f.__name__: f for f in (small, large, scaling, warm, component, commands, features, nuts, exact)
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
parser.add_argument("--series", type=int, default=1000)
parser.add_argument("--figure")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    for section in args.sections:
        SECTIONS[section]()
