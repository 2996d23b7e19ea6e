"""Time gpcox beside NIFTy.re and NumPyro's NUTS, each job in a fresh process with no disk cache.

python benchmarks/speed.py REFERENCE_FOLDER [SECTION ...] [--figure FILE]
"""

import argparse
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import references


@functools.cache
def job(name, *arguments):
    command = [sys.executable, Path(__file__).with_name("jobs.py"), name, args.folder, *arguments]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def table(*columns):
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def cost(result):
    return f"{result['seconds']:.1f} s, {result['GB']:.1f} GB"


def interval(result):
    return "{:.2f} to {:.2f}".format(*result["scale"])


def small():
    table("problem", "gpcox", "NIFTy.re", "NUTS", "gain on the faster")
    for name in references.NAMES:
        runs = [job("cold", name, tool) for tool in ("gpcox", "nifty", "nuts")]
        cells = [f"{cost(r)}; {r['mean error']:.2f}, {r['width']:.2f}" for r in runs]
        row(name, *cells, f"{min(r['seconds'] for r in runs[1:]) / runs[0]['seconds']:.1f}x")


def large():
    table("bins", "gpcox", "its scale", "NIFTy.re", "its scale", "gain")
    for name in ("65,536", "256 x 256", "512 x 512"):
        ours, peer = job("cold", name, "gpcox"), job("cold", name, "nifty")
        gain = f"{peer['seconds'] / ours['seconds']:.1f}x"
        row(name, cost(ours), interval(ours), cost(peer), interval(peer), gain)


def scaling():
    from matplotlib.figure import Figure

    table("bins", "gpcox", "its scale", "µs a cell", "transforms a draw", "share in FFTs")
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for label, names in {
        "1-D": ("65,536", "262,144", "1,048,576"),
        "2-D": ("256 x 256", "512 x 512", "1024 x 1024"),
        "3-D": ("64 x 64 x 64", "128 x 128 x 64"),
    }.items():
        runs = [job("cold", name, "gpcox") for name in names]
        for name, r in zip(names, runs):
            each, share = 1e6 * r["seconds"] / r["cells"], r["fft seconds"] / r["seconds"]
            row(name, cost(r), interval(r), f"{each:.0f}", f"{r['transforms']:.0f}", f"{share:.0%}")
        ax.loglog([r["cells"] for r in runs], [r["seconds"] for r in runs], "o-", label=label)
    ax.set(xlabel="bins", ylabel="seconds for 100 draws")
    ax.legend(frameon=False)
    if args.figure:
        figure.savefig(args.figure, dpi=110)


def warm():
    result = job("warm", str(args.series))
    table("way", "seconds a series", "gain on NUTS")
    for way, seconds in result.items():
        row(way, f"{seconds:.2f}", f"{result['nuts'] / seconds:.0f}x")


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


SECTIONS = {f.__name__: f for f in (small, large, scaling, warm, nuts, component, exact)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
parser.add_argument("--series", type=int, default=1000)
parser.add_argument("--figure")
args = parser.parse_args()
for section in args.sections:
    SECTIONS[section]()
