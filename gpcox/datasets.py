"""Data that ship with the package."""

from pathlib import Path

import numpy as np

from gpcox.data.events import Events


def coal_mining() -> Events:
    """The 191 explosions in British coal mines, 1851 to 1962, that killed ten or more people.

    From Jarrett (1979), Biometrika 66, 191-193, by way of the R package boot.
    """
    here = Path(__file__).parent
    packaged = here / "coal_mining.tsv"  # where a wheel puts the repository's one copy
    path = packaged if packaged.exists() else here.parent / "data" / "coal_mining.tsv"
    rows = [line for line in path.read_text("utf-8").splitlines() if line[:1].isdigit()]
    return Events(np.array([row.split("\t")[0] for row in rows], "M8[D]"))
