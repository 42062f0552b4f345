"""Finding a data file, or downloading it.

A file is looked for under ``$HESSIANFREE_DATA``, then in the user's cache, and is otherwise
downloaded into that cache and checked against a hash.
"""

import hashlib
import http.client
import os
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from hessianfree.support.files import atomic_write

_BAD_GZIP = (OSError, EOFError, zlib.error)


def find(name: str) -> Path | None:
    """The path of a data file that is on this machine already."""
    paths = [Path(os.environ.get("HESSIANFREE_DATA") or _cache(), name), _cache() / name]
    return next((path for path in paths if path.is_file()), None)


def fetch(
    name: str,
    urls: Sequence[str],
    sha256: str,
    extract: Callable[[bytes], bytes] = bytes,
    hashed: Callable[[bytes], bytes] = bytes,
) -> Path:
    """The path of a data file, which is downloaded if it has to be.

    `extract` turns a download into the file, and `hashed` turns the file into what `sha256` is of.
    """
    if found := find(name):
        return found
    failures = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = extract(response.read())
            if hashlib.sha256(hashed(content)).hexdigest() != sha256:
                raise ValueError("the download has the wrong hash")
        except (*_BAD_GZIP, ValueError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
            continue
        path = _cache() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
        return path
    raise FileNotFoundError(
        f"could not download {name}. Put it under the folder that HESSIANFREE_DATA names, or at "
        f"{_cache() / name}{''.join(failures)}"
    )


def _cache() -> Path:
    return platformdirs.user_cache_path("hessianfree")
