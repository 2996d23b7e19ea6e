import inspect
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import references
from conftest import ROOT

import gpcox

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


EXAMPLES = [
    pytest.param(
        page, id=page.name, marks=[pytest.mark.slow] * (page.stem in ("recipes", "numpyro"))
    )
    for page in PAGES
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path):
    assert runpy.run_path(str(ROOT / "scripts" / "draw_docs.py"))["run"](page, tmp_path) > 0


def test_the_reference_is_current_and_gives_every_argument():
    tool = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert tool["PAGE"].read_text("utf-8") == tool["page"](), "run scripts/write_reference.py"
    things = {n: thing for section in tool["SECTIONS"] for n, thing in tool["entries"](section)}
    assert set(gpcox.__all__) - {"kernels"} <= {name.split(".")[0] for name in things}
    things["plots"] = gpcox.plots
    for name, thing in things.items():
        owner = things.get(name.split(".")[0])
        shared = gpcox.Term if isinstance(thing, type) and issubclass(thing, gpcox.Term) else owner
        words = re.findall(r"\w+", f"{inspect.getdoc(thing)} {inspect.getdoc(shared)}")
        assert {p.name for p in tool["arguments"](thing) or ()} <= set(words), name


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
            path = page.parent / target
            assert path.exists(), (page.name, target)
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in path.read_text("utf-8").lower(), anchor


@pytest.mark.parametrize("flags", [[], ["--tutorial"]])
def test_the_coal_script(flags, tmp_path):
    command = [sys.executable, ROOT / "scripts" / "fit_coal.py", "--out", tmp_path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "can be trusted" in done.stdout and "lengthscale" in done.stdout
    assert len(list(tmp_path.glob("*.png"))) == 8


def test_the_tutorial_model_is_the_reference():
    build = runpy.run_path(str(ROOT / "scripts" / "fit_coal.py"))["tutorial_model"]
    model = build(gpcox.datasets.coal_mining())
    reference = references.read(ROOT / "tests" / "references", "coal_tutorial")
    np.testing.assert_array_equal(model.data.counts, reference["counts"])
    fit = model.fit()
    assert references.passes(references.measures(reference, fit.expected_counts(), fit.parameters))
