"""The numbers that identification was tuned with, and the reasons for them.

Inputs, outputs and states all have a variance of 1.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class Family(NamedTuple):
    """The spreads of a kind of net's weights that are expected before the data speak."""

    into: float
    out: float


@dataclass(frozen=True)
class LinearTuning:
    """How linear systems are found."""

    # A ridge keeps smooth inputs from confusing past and future. Little of it suits clean data.
    horizons_and_ridges: tuple[tuple[int, float], ...] = (12, 1e-3), (40, 1e-3), (20, 1e-7)
    most_columns: int = 400  # of a regression, which needs several rows for each
    rows_per_column: int = 3
    longest_delay: int = 60
    output_lags: int = 12
    # Noise hides the start of a response, so dead times are also tried so much shorter.
    shortenings: tuple[int, ...] = 0, 1, 2, 4
    clear_gain: float = 3  # in nats, of a longer one
    most_order: int = 16
    patience: int = 3  # a resonance takes two more states before it gains anything
    rounds: int = 3


@dataclass(frozen=True)
class FitTuning:
    """How one system is fitted."""

    # A round has so many updates with one estimate of the noise. A fit ends with one that gains
    # too few nats.
    updates: int = 8
    least_gain: float = 0.3
    first_damping: float = 1e-3  # as a share of the curvature of a bias
    least_noise: float = 1e-5  # below it, no model is better than another
    white_span: float = 1.25  # white errors have one of about 1.1
    # A fit absorbs part of its errors' correlation, so a comparison assumes so many times as much,
    # unless the logarithms of the errors differ by so much.
    doubt: float = 2
    beyond_doubt: float = 0.7
    # Priors. Weights that move a state are in units of its usual change in a step.
    state_spread: float = 3
    linear_spread: float = 1
    # Most systems are nonlinear in their states, and less so in their inputs and sensors.
    input_share: float = 0.3
    sensor_share: float = 0.3
    bias_share: float = 1.5
    conviction: float = 20  # a family's spreads count as so many weights that the data determine
    # A pole that is this far outside the unit circle costs half a nat for each measurement.
    instability: float = 0.01
    # Initial states
    head: int = 50
    state_updates: int = 10
    state_tolerance: float = 1e-2
    guesses: int = 8


@dataclass(frozen=True)
class SearchTuning:
    """Which systems are tried."""

    # Rounded corners suit limits and overflows. Gentle tanh units are like a polynomial, which
    # extrapolates.
    families: dict[str, Family] = field(
        default_factory=lambda: {"tanh": Family(0.3, 1), "abs": Family(1, 0.3)}
    )
    hidden: int = 8
    most_hidden: int = 32
    worthwhile: float = 0.98  # a larger system has to leave less than this share of the errors
    # Long windows teach slow dynamics, and short ones lead a poor start past local minima.
    window: int = 1024
    short_window: int = 64
    rounds: int = 6
    final_rounds: int = 10
    # Systems are compared on so many steps, in pieces. Only the best gets more of them.
    sample: int = 8192
    piece: int = 512
    most_steps: int = 300_000  # more would take gigabytes, and add little
    # Restarts may take so many steps together. Short records need the most, and can afford them.
    restart_steps: int = 24_000
    most_restarts: int = 10
    # Fits with up to so many times the best's errors have a vote. If there are enough of them, and
    # they disagree by so much, their consensus is learnt from made-up records.
    voters_error: float = 2.5
    least_voters: int = 5
    disagreement: float = 0.05
    made_up_steps: int = 4000
    most_copies: int = 8
    # Shares of the time, up to the end of the linear systems and of the search on a sample.
    linear_time: float = 0.3
    search_time: float = 0.6
    # A system is fragile if inputs that are so much larger take it so far beyond the measurements.
    # Its errors then count so many times.
    stress: float = 1.5
    runaway: float = 10
    fragility: float = 2


LINEAR, FIT, SEARCH = LinearTuning(), FitTuning(), SearchTuning()
