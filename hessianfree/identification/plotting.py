"""A picture of simulations beside their measurements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hessianfree.support import pictures


def comparison(
    measured: Sequence[np.ndarray],
    simulated: Sequence[np.ndarray],
    heads: Sequence[int],
    names: Sequence[str] | None,
) -> Any:
    """A panel for each output, with the records in a row. Their `heads` are shaded, not scored."""
    y, y_sim = np.concatenate(measured), np.concatenate(simulated)
    starts, outputs = np.cumsum([0, *map(len, measured[:-1])]), y.shape[1]
    errors = y - y_sim
    for start, head in zip(starts, heads, strict=True):
        errors[start : start + head] = np.nan
    figure = pictures.new_figure(9, 3.6 * outputs)
    panels = figure.subplots(2 * outputs, sharex=True, height_ratios=[3, 1] * outputs)
    for index, (upper, lower) in enumerate(panels.reshape(-1, 2)):
        # Dots, because a line would not show a measurement between two missing ones.
        upper.plot(y[:, index], ".", color="darkgray", markersize=4, label="measured")
        upper.plot(y_sim[:, index], linewidth=1, label="simulated")
        lower.plot(errors[:, index], ".", color="tab:red", markersize=1.5)
        for start, head in zip(starts, heads, strict=True):
            upper.axvspan(start, start + head, color="gold", alpha=0.25, label="sets the state")
        rmse = np.sqrt(np.nanmean(errors[:, index] ** 2))
        name = names[index] if names else "y" if outputs == 1 else f"y[{index}]"
        upper.set(ylabel=name, title=f"free-running RMSE {rmse:.3g}")
        lower.set(ylabel="error")
    handles = [*panels[0].lines, panels[0].patches[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    panels[-1].set_xlabel("step")
    return figure
