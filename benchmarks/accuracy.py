"""The four measures, and the error in the tails, of every method on every reference.

    python benchmarks/accuracy.py REFERENCE_FOLDER [--methods mgvi nuts] [--seeds 1]

With several seeds, each figure is the worst among them.
"""

import argparse
import warnings

import references

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--methods", nargs="+", default=["mgvi", "nuts", "joint-mgvi", "map"])
parser.add_argument("--problems", nargs="+", default=references.NAMES)
parser.add_argument("--seeds", type=int, default=1)
args = parser.parse_args()
warnings.filterwarnings("ignore", "The fit should not be trusted")

header = True
for method in args.methods:
    for name in args.problems:
        reference = references.read(args.folder, name)
        model, runs = references.model(reference), []
        for seed in range(args.seeds):
            fit = model.fit(method, draws=1000, seed=seed, progress=False)
            runs.append(references.measures(reference, fit.expected_counts(), fit.parameters))
        if header:
            print("| method | problem |", " | ".join(runs[0]), "| passes |\n" + "|---" * 9 + "|")
            header = False
        worst = [
            max((run[key] for run in runs), key=lambda value: abs(value - ("width" in key)))
            for key in runs[0]
        ]
        cells = " | ".join(f"{value:.2f}" for value in worst)
        passed = sum(map(references.passes, runs))
        print(f"| {method} | {name} | {cells} | {passed} of {len(runs)} |", flush=True)
