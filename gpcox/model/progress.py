"""Show where a fit stands: as a bar on a screen, and as a line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from gpcox.inference.problem import Report

INTERVAL = 10.0  # seconds before and between lines, so that a short fit stays silent


@contextlib.contextmanager
def reporter(method: str, wanted: bool | None) -> Iterator[Report]:
    screen = sys.stderr.isatty() or "ipykernel" in sys.modules
    drawn, start = screen if wanted is None else wanted, time.monotonic()
    due = start + INTERVAL

    def report(text: str) -> None:
        nonlocal due
        bar.set_postfix_str(text, refresh=False)
        bar.update()
        if wanted is None and not screen and (now := time.monotonic()) >= due:
            print(f"gpcox, {now - start:.0f} s: {text}", file=sys.stderr, flush=True)
            due = now + INTERVAL

    with tqdm(desc=method, unit=" steps", disable=not drawn, leave=False) as bar:
        yield report
