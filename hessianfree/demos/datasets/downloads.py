"""Finding a data file under ``$HESSIANFREE_DATA`` or in the user's cache, or downloading it."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from hessianfree.support.extras import how_to_install


def find(name: str) -> Path | None:
    """The path of a data file that is on this machine already."""
    paths = [Path(os.environ.get("HESSIANFREE_DATA") or _cache(), name), _cache() / name]
    return next((path for path in paths if path.is_file()), None)


def fetch(
    name: str, urls: Sequence[str], sha256: str, unpack: Callable[[bytes], bytes] = bytes
) -> Path:
    """The path of a data file, which is downloaded into the cache if it has to be.

    `unpack` turns a download into the file, which `sha256` is of.
    """
    if found := find(name):
        return found
    advice = f"Put it under the folder that HESSIANFREE_DATA names, or at {_cache() / name}"
    try:
        import pooch
    except ImportError as error:
        raise ImportError(
            f"downloading {name} needs pooch. {advice}; or {how_to_install('demos')}"
        ) from error

    def download(url: str, draft: str, _: object) -> None:
        pooch.HTTPDownloader(timeout=30, chunk_size=2**16)(url, packed := io.BytesIO(), None)
        Path(draft).write_bytes(unpack(packed.getvalue()))

    failures = ""
    for url in urls:
        try:
            return Path(pooch.retrieve(url, sha256, name, _cache(), downloader=download))
        except (OSError, ValueError, EOFError, zlib.error, zipfile.BadZipFile) as error:
            failures += f"\n  {url}: {error}"
    raise FileNotFoundError(f"could not download {name}. {advice}{failures}")


def _cache() -> Path:
    return platformdirs.user_cache_path("hessianfree")
