"""The numbers that the optimizer for PyTorch was tuned with, and the reasons for them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from hessianfree.backend.whitening import Adaptation, Momentum
from hessianfree.curvature.whitening import WhiteningSettings
from hessianfree.optimizers.tuning import NoisyTuning


@dataclass(frozen=True)
class JacobianTuning:
    """How the Jacobian is found and kept."""

    # Up to so many rows or columns, a batched pass for each is quicker than looking for products.
    few_passes: int = 16
    tiny_share: float = 1 / 50  # of a chunk, up to which a pass waits on Python, not on arithmetic
    most_groups: int = 32  # into which an output is split, if its entries share rows of a product
    # What the general route finds is stored, if that is at most so many entries.
    stored_values: int = 2**25
    # The rest is formed chunk by chunk. A CPU gains by its cache, and a GPU by few launches.
    cpu_chunk_values: int = 2**22
    gpu_chunk_values: int = 2**26
    # How far a product with it may be from autograd's. Float32 may have been rounded to TF32.
    float64_mismatch: float = 1e-9
    float32_mismatch: float = 5e-3
    half_mismatch: float = 0.1

    def chunk_values(self, device_type: str) -> int:
        """How many numbers to work on at a time."""
        return self.gpu_chunk_values if device_type == "cuda" else self.cpu_chunk_values

    def mismatch(self, dtype: torch.dtype) -> float:
        """That for a computation which passes through a type."""
        known = {64: self.float64_mismatch, 32: self.float32_mismatch}
        return known.get(torch.finfo(dtype).bits, self.half_mismatch)


@dataclass(frozen=True)
class SolveTuning:
    """Which solver "auto" takes, and how large its matrices are."""

    # On the general route each row of the exact matrix takes a pass, so this many cost about as
    # much as one long solve. More pay only in a precise fit, and only if J can be stored.
    exact_side: int = 512
    precise_general_side: int = 2048
    precise_side: int = 8192  # three such squares take 1.5 GiB
    # Once the damping is below so many roundings of the matrix's norm, steps would stall. So its
    # factor is refined, if there is room for twice as many squares.
    blurred_roundings: int = 8
    refined_side: int = 4096
    widest_block: int = 128  # of the loss's curvature; each of its rows takes a pass
    # A sketch has at most so many rows and entries. On the general route a row takes a pass.
    sketch_rows: int = 4096
    general_sketch_rows: int = 256
    sketch_values: int = 2**27
    last_pivots: int = 9  # of its factor, which tell how much it has missed
    # CG goes on until its relative progress per iteration is below this.
    sketch_iterations: int = 100
    sketch_tolerance: float = 5e-4
    # A Gram matrix is summed in bands of so many rows, each as far as the diagonal.
    cpu_band: int = 192
    gpu_band: int = 2048

    def band(self, device_type: str) -> int:
        """That for a device."""
        return self.gpu_band if device_type == "cuda" else self.cpu_band


@dataclass(frozen=True)
class StepTuning:
    """How Levenberg-Marquardt steps are made."""

    # Damping falls after any step that is not poor, but gently. A quicker fall wastes factors on
    # steps that fail, and lets a net hide a shock between its points. It is brisker after a step
    # that is close to the model, and after one that has needed no correction.
    fair_fall: float = 1 / 1.5
    close_fall: float = 1 / 2
    close_ratio: float = 0.9
    timid_fall: float = 1 / 5
    rise: float = 3
    reach: float = 100
    solves: int = 8  # each with more damping, until one lowers the loss
    # A step is corrected until it gains this share of what the model expects. With a sketch, each
    # correction takes a long solve.
    good_enough: float = 0.99
    corrections: int = 8
    sketch_corrections: int = 2
    # A weight stays if a step would multiply it by more than this, for under a share of its gain.
    leap: float = 2
    idle_share: float = 0.5
    shrink: float = 0.4
    shrinkings: int = 5
    roundings: int = 16  # a step that moves the residuals by fewer only follows their rounding
    bound_rounds: int = 10  # in which a step finds the weights that their bounds hold
    # A user's own code has undone a step if it leaves less than this share, so many times in a row.
    undone_share: float = 0.01
    undone_steps: int = 3


@dataclass(frozen=True)
class SplitTuning:
    """How a closure's terms are modelled."""

    # An absolute value gets the curvature of its size, or of this share of the mean size. Without a
    # floor, a value that has come near zero could never leave.
    least_size: float = 1e-3


@dataclass(frozen=True)
class NewtonTuning:
    """How steps with the true Hessian are made."""

    # Each round of equilibration halves the orders of magnitude that are left between the rows.
    dense_rounds: int = 8
    sampled_rounds: int = 2
    probes: int = 4
    # Lanczos keeps at most so many numbers, and stops at this share of the gradient.
    basis_values: int = 2**27
    residual: float = 1e-2
    check_period: int = 5
    # Every so many steps, and at the end, it looks for negative curvature from a random vector.
    search_period: int = 8
    search_iterations: int = 50
    tries: int = 20  # each with more damping, which needs no new product
    doublings: int = 20  # of a step along negative curvature, which starts near rounding


@dataclass(frozen=True)
class LayerTuning:
    """How K-FAC's factors are measured. Each step has its own, from its batch alone."""

    samples: int = 2  # backward passes; one would too often miss a small parameter's curvature
    most_patches: int = 8192  # of a convolution, which then shows only its first examples
    most_units: int = 4096  # factors of a larger vocabulary would cost far more than its passes
    largest_side: int = 640  # a wider factor keeps only blocks along its diagonal


class Pace(NamedTuple):
    """What differs between whitened steps on labels and on other targets."""

    # Gradients are taken this share of the way from the average to the latest weights.
    first_lead: float
    last_lead: float
    # How often the factors adapt, and when the momentum grows, as in `WhiteningSettings`.
    ramp: int
    period: int
    halvings: tuple[int, ...] = ()


@dataclass(frozen=True)
class WhitenedTuning:
    """When steps are whitened, and how they differ from those of our own nets."""

    # They start when so many batches in a row have been new, so several steps on each are checked.
    least_changes: int = 2
    # Gauss-Newton steps come first, until so many have not halved the loss; sooner if none has.
    patience: int = 14
    first_patience: int = 8
    most_solves: int = 30  # each costs about ten whitened steps, and a long run gains nothing by it
    # The low loss that they leave keeps steps short, but those grow by this factor at each check.
    growth: float = 2
    # They need hundreds of steps to get ahead, so a large batch first gets more of K-FAC's.
    rows_per_lead_in: int = 200
    longest_lead_in: int = 100
    recency: float = 6  # the average reaches back over about 1 / recency of the steps
    # A short run gains by a long lead, and a precise fit by a short one; it is halfway there after
    # so many steps. Noise in the gradients and the factors holds such a fit up, so its momentum
    # grows, though only twice, and its factors adapt seldom. Labels are never fitted precisely.
    pace: Pace = Pace(first_lead=0.35, last_lead=0.08, ramp=50, period=16, halvings=(200, 600))  # noqa: RUF009
    labels_pace: Pace = Pace(first_lead=0.6, last_lead=0.25, ramp=25, period=12)  # noqa: RUF009
    lead_half_life: int = 300
    # The average's lag is a momentum already, and makes a long one swing. PyTorch's batches are
    # often small, and so the factors are cheaper than those of our own nets.
    whitening: WhiteningSettings = WhiteningSettings(  # noqa: RUF009
        largest_side=320,
        adaptation=Adaptation(rate=0.03, reach=0.6, largest=500),
        momentum=Momentum(rate=0.4, lead=0.4),
        most_scale=2.5,
    )
    # If random changes of this size to all weights would more than double the loss, steps shrink.
    tolerated_noise: float = 0.05
    # A loss below this share of that is held up by the steps' own noise, so they shrink with a
    # power of it. A likelihood's loss may only be on its way through zero, and so there is a limit.
    precise_fit: float = 3e-3
    fineness_power: float = 1 / 6
    finest: float = 0.5
    # If the first 32 steps raise the loss by this share, they are made again, so much shorter.
    most_rise: float = 0.5
    restart_factor: float = 4
    most_restarts: int = 4
    # A step lowers its own batch's loss, to first order, by up to about this multiple of that loss
    # even if all rows are new. Before so many steps, that is progress and no sign of overfitting.
    usual_gain: float = 1
    decay_delay: int = 128
    # Once a classifier has separated its rows, no step gains anything, but the gap is still there.
    gap_memory: float = 0.97
    separated_loss: float = 0.003  # of a row; new rows are taken to have at least this
    # The lag also damps the steps' noise, so their size can fall more slowly.
    size: NoisyTuning = NoisyTuning(warm_up=10, half_life=1500)  # noqa: RUF009


@dataclass(frozen=True)
class CaptureTuning:
    """When a function is replayed as a CUDA graph."""

    patience: int = 1  # steps that repeat a trace before it is captured, which costs about as many
    mismatch: float = 1e-3  # between a replay's residuals and a call's, which are mostly identical


JACOBIAN, SOLVES, STEP, CAPTURE = JacobianTuning(), SolveTuning(), StepTuning(), CaptureTuning()
SPLIT, NEWTON = SplitTuning(), NewtonTuning()
LAYERS, WHITENED = LayerTuning(), WhitenedTuning()
