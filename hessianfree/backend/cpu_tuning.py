"""How the CPU's work is cut up, for the cache and for the threads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThreadTuning:
    """When threads pay."""

    # The values of a block, for each thread. On fewer, NumPy is done before the threads start.
    block: int = 2**16
    # One thread works on so many values in about the time that Numba takes to start.
    start_up: int = 2**28
    # The most that a thread needs. One that takes longer was waiting for a core, so all pause for
    # so many times the loss, up to some seconds.
    seconds_a_value: float = 2e-8
    pause: float = 20
    longest_pause: float = 0.3
    # NumPy works out half of ``a @ a.T``, and mirrors it on one thread. With so many, that takes
    # longer than the other half would.
    full_squares: int = 8


@dataclass(frozen=True)
class ConvolutionTuning:
    """The tiles of patches."""

    # The values of a tile, unless that would leave too few rows for a fast product.
    tile: int = 2**17
    least_rows: int = 512
    # Narrow patches take longer to gather than to multiply, so up to so many values are kept.
    narrow: int = 64
    most_kept: int = 2**26
    # A transposed product gathers, unless that moves so many times as many values as scattering,
    # which threads do not share well.
    waste: float = 2
    threaded_waste: float = 6
    # Fewer patches' values are not worth Numba's start. BLAS then shares each product, which needs
    # larger tiles.
    least_threaded: int = 2**20
    shared_tile: int = 2**18


THREADS = ThreadTuning()
CONVOLUTION = ConvolutionTuning()
