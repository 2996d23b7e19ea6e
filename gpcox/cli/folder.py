"""The folder of results. Only files that the command wrote, and that are unchanged, may go."""

import hashlib
import json
import signal
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpcox.files import atomic

MANIFEST = ".gpcox-files.json"  # the digest of each file that earlier runs wrote


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _written(out: Path) -> dict[str, list[str]]:
    try:
        return {Path(k).name: list(v) for k, v in json.loads((out / MANIFEST).read_bytes()).items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{out / MANIFEST} is damaged. Choose another --out.") from None


def check(out: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which writing these files would fail, or would lose the user's work."""
    nearest = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(
            f"Cannot write in {nearest}: {error.strerror}. Choose another --out."
        ) from None
    written = _written(out)
    for name in sorted({*names, *written}):
        path = out / name
        if not (path.exists() or path.is_symlink()):
            continue
        if path.is_symlink() or not path.is_file() or _digest(path) not in written.get(name, ()):
            cause = "was changed since gpcox wrote it" if name in written else "is not from gpcox"
            raise ValueError(
                f"{path} {cause}, and would be lost. Move it, or choose another --out."
            )


def publish(draft: Path, out: Path) -> None:
    """Move the files of `draft` into `out`, in place of an earlier run's."""
    new = {path.name: [_digest(path)] for path in draft.iterdir()}
    check(out, new)
    old = _written(out)
    # The renames take an instant. An interrupt among them would mix two runs.
    handlers = {sig: signal.signal(sig, signal.SIG_IGN) for sig in (signal.SIGINT, signal.SIGTERM)}
    try:
        _record(out, {name: old.get(name, []) + new.get(name, []) for name in old | new})
        for name in new:
            (draft / name).replace(out / name)
        for name in old.keys() - new.keys():
            (out / name).unlink(missing_ok=True)
        _record(out, new)
    finally:
        for sig, handler in handlers.items():
            signal.signal(sig, handler)


def _record(out: Path, digests: Mapping[str, list[str]]) -> None:
    atomic.write(out / MANIFEST, json.dumps(digests, indent=1).encode())
