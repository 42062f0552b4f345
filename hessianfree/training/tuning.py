"""The numbers that the training loop was tuned with, and the reasons for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopTuning:
    """Of "auto" batches, the average of the weights, and the rules that end a run."""

    # "auto" starts with so many rows, and doubles them after so many updates, then after twice as
    # many, and so on: as the fit improves, the gradient sinks into the sampling noise.
    first_rows: int = 2500
    doubling: int = 350
    most_values: int = 2**27  # of a batch's activations
    # Noisy steps make recurrent weights grow until the dynamics are chaotic, and nothing is learnt
    # after that. So sequences start with so many targets, in at most this share of all the rows.
    first_recurrent_targets: int = 10_000
    most_share: float = 0.25
    recency: int = 20  # the average reaches back over about the last 1 / recency of the updates
    compared_rows: int = 4096  # on which it meets the latest weights, whenever it has been renewed
    target_share: float = 1e-6  # the default `target_err`, as a share of the size of the loss
    overfitting_grace: int = 11
    overfitting_span: int = 9
    stall_span: int = 20
    stall_roundings: int = 4


@dataclass(frozen=True)
class DataTuning:
    """How the data is measured, and when it is refused."""

    # An excerpt has at most so many examples, and about so many values unless that leaves too few.
    # Results depend on it, so it does not follow the memory limit.
    excerpt_rows: int = 512
    excerpt_values: int = 2**16
    least_excerpt_rows: int = 16
    least_spread: float = 1 / 8  # a column with less is never left as it is
    target_spread: float = 0.5  # larger targets need larger weights than a net starts with
    reach: float = 4  # a spread is the deviation, or more if a value lies beyond so many of that
    rarely_varies: float = 0.9  # one value in this share of the rows says little of a scale
    chance: float = 1e-3  # that a few rows lie closer together than the bound on their spread
    gap: float = 8  # targets share a scale, unless their sizes leave a gap of this factor
    nearby: float = 1 / 8  # a loss must rise already at this share of the targets' spread
    least_roundings: int = 500  # of its mean, in a column's spread; the net's sums would blur fewer
    tolerated_share: float = 0.05  # of the targets' variance, that noise may put out of range
    # More columns are taken to share a unit, as pixels do, and some may hold only noise.
    most_separate_columns: int = 32


@dataclass(frozen=True)
class DecayTuning:
    """How ``weight_decay="auto"`` follows the generalisation gap on held-out rows."""

    # The gap is noisy, so an epoch moves the level's logarithm by this share of the way, and the
    # way counts as a factor of at most `reach`.
    rate: float = 0.5
    reach: float = 4
    # The first gap is mostly chance, so the level starts at this share of what it asks for.
    first_share: float = 0.1
    # A CUDA graph freezes the strength, which so waits until the level is this factor away.
    step: float = 1.5


LOOP, DATA, DECAY = LoopTuning(), DataTuning(), DecayTuning()
