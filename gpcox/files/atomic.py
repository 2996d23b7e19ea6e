"""Write a file so that a failure, or a kill, leaves the earlier one whole and no draft behind."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Any


def write(path: Path, content: Any) -> None:
    draft = path.with_name(f".gpcox-{secrets.token_hex(8)}")
    try:
        try:  # on Linux a file can stay nameless until it is whole
            descriptor, named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except (AttributeError, OSError):
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0)
            descriptor, named = os.open(draft, flags, 0o666), True
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
            if not named:  # only with a folder's descriptor does Python's link follow symlinks
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
