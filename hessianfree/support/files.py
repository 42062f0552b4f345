"""Writing files so that a reader never sees half of one."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete.

    With `durable`, it is on the disk by then, and so outlasts a loss of power too.
    """
    target = Path(path).resolve()  # so that a link stays one
    require_folder("a file", target)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Remove what killed processes have left of their writes to `path`."""
    target = Path(path).resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}"):
        draft.unlink(missing_ok=True)


def require_folder(name: str, path: str | os.PathLike[str]) -> None:
    """Refuse a path whose folder does not exist."""
    if not (folder := Path(path).parent).is_dir():
        raise FileNotFoundError(f"{name} must be in a folder that exists, not in {folder}")
