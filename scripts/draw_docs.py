"""Run the examples in the docs' pages, and keep the figures that they save."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(page: Path, folder: Path) -> int:
    """Run a page's Python blocks in order, in `folder`. Returns their number."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    shutil.copytree(ROOT / "data", folder / "data")
    scope = {"__name__": __name__}
    with contextlib.chdir(folder):
        for block in blocks:
            exec(compile(block, page.name, "exec"), scope)
    return len(blocks)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["tutorial.md", "recipes.md", "kernels.md"]:
        with tempfile.TemporaryDirectory() as scratch:
            run(ROOT / "docs" / name, Path(scratch))
            for figure in Path(scratch).glob("*.png"):
                shutil.copy(figure, ROOT / "docs" / "figures")
