"""A model as a table."""

from hessianfree.nn.model import Model


class Summary(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def summarise(model: Model, footer: str) -> Summary:
    """A row for each layer, with the weights that lead into it."""
    rows = [("", "Layer", "Units", "Activation", "From", "Weights")]
    for index, layer in enumerate(model.layers):
        blocks = {pre: block for (pre, post), block in model.blocks.items() if post == index}
        count = sum(block.stop - block.start for block in blocks.values())
        kind, activation = type(layer).__name__, repr(layer.activation).replace("()", "")
        sources = ", ".join(map(str, blocks))
        rows.append((str(index), kind, f"{layer.size:,}", activation, sources, f"{count:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "><><<>", widths, strict=True)
        )
        for row in rows
    )
    return Summary("\n".join([*lines, footer]))
