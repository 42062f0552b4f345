"""Drawing the demos' pictures."""

import os
from pathlib import Path
from typing import Any, TypeAlias

#: Where a picture goes: to a file, to a window (True) or nowhere (False).
Destination: TypeAlias = bool | str | os.PathLike[str]


def new_figure(width: float, height: float) -> Any:
    """An empty matplotlib figure, with its size in inches."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("pictures need matplotlib: pip install matplotlib") from error
    return pyplot.figure(figsize=(width, height), layout="constrained")


def present(figure: Any, destination: Destination, name: str) -> None:
    """Save or show a figure. Where no window can open, it is saved as ``name.png``."""
    from matplotlib import pyplot

    if destination is True and figure.canvas.required_interactive_framework is None:
        in_notebook = "inline" in pyplot.get_backend()
        destination = in_notebook or f"{name}.png"
    if isinstance(destination, bool):
        pyplot.show()
    else:
        Path(destination).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(destination, dpi=130)
        print(f"saved {destination}")
    pyplot.close(figure)
