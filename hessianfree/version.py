"""The version of the package, and that of the data that it stores."""

__version__ = "1.0.0.dev0"

#: Of the plain data in files and pickles. ``saving/migrations.py`` leads up to it.
FORMAT_VERSION = 3


def require_readable(source: object, version: int) -> None:
    """Refuse data that a later version of the package has written."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and hessianfree {__version__} reads up to "
            f"{FORMAT_VERSION}: upgrade hessianfree"
        )
