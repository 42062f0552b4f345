"""The numbers that the Gauss-Newton stepper was tuned with, and the reasons for them."""

from dataclasses import dataclass

from hessianfree.optimizers.step_control import Schedule


@dataclass(frozen=True)
class ChoiceTuning:
    """How a preconditioner, its iterations and its curvature batch are chosen."""

    # "auto" takes the exact factor up to so many rows, and a cost of so many products. In float32,
    # rounding ends a fit before K-FAC has fallen far behind.
    exact_side: int = 4096
    exact_products: int = 300
    rounded_exact_products: int = 60
    # Residual space loses more to rounding, so float32 takes it only where it is tiny.
    rounded_residual_side: int = 256
    rounded_exact_iterations: int = 4  # they make up for rounding in a float32 factor
    # Times, in operations of a large matrix product. A curvature product takes the first three
    # beside its own: for each value of a layer, for each step, and once.
    value_cost: float = 200
    step_cost: float = 2e5
    product_cost: float = 4e6
    factoring_cost: float = 1.8
    other_products: int = 7  # of an update, beside those of its solve
    # Far from a minimum, an exact step gains no more than one of K-FAC. So if it costs more than
    # `cheap_exact` of those, "auto" first makes as many as would pay for `lead_in` exact ones.
    cheap_exact: float = 2.5
    lead_in: int = 15
    # Whitening needs hundreds of updates to get ahead, so "auto" takes it from so many in an epoch.
    least_batches: int = 12
    # With K-FAC, fresh rows are worth more than a better solve for the old ones, except in a
    # recurrence, whose dependence between steps the factors miss.
    minibatch_iterations: int = 1
    full_batch_iterations: int = 5
    recurrent_iterations: int = 15
    # So many examples measure the curvature well enough, in a batch that has at least so many.
    sample: tuple[int, int] = 2500, 7500
    recurrent_sample: tuple[int, int] = 1000, 2000
    inversion_period: int = 20  # updates of one iteration are so quick that they share inverses


@dataclass(frozen=True)
class SolverTuning:
    """How CG runs, and at which precision."""

    first_snapshot: int = 5
    snapshot_spacing: float = 1.3
    seconds_queued: float = 2e-4  # the device needs this much work while the host checks on it
    most_queued: int = 16
    longest_graph: int = 8  # in iterations; the device idles for microseconds between two graphs
    rounding_flops: float = 1e9  # a smaller product waits on launches, so rounding buys no time
    most_offset: float = 4  # rounding would blur an input whose mean is more spreads from 0
    # A check of the precision costs a full product, so it is made on a schedule, or on suspicion.
    check_every: int = 8
    tolerated_mismatch: float = 0.05
    # The share of its first value down to which a precision serves a loss: its rounding, squared.
    bf16_reach: float = 2.0**-16
    tf32_reach: float = 2.0**-22
    forward_reach: float = 2.0**-12  # till then a TF32 forward pass moves it by under a thousandth


@dataclass(frozen=True)
class StepTuning:
    """How the strategies make a step, and what the `Safeguards` ask of it."""

    warm_start: float = 0.95
    # The reach is wide, so that only damping that is far astray leaves Martens' rule.
    after_long_solve: Schedule = Schedule(rise=1.5, fall=0.66, reach=1e4)
    # PyTorch's scaled damping starts as strong as the curvature, and has a long way to fall.
    after_scaled: Schedule = Schedule(rise=2, fall=0.4, reach=1e4)
    # The more an update of short solves costs, the quicker damping has to find its level.
    after_one_iteration: Schedule = Schedule(rise=1.5, fall=0.9, reach=30)
    after_several: Schedule = Schedule(rise=1.5, fall=0.66, reach=30)
    after_full_batch: Schedule = Schedule(rise=2, fall=0.4, reach=30)
    after_exact: Schedule = Schedule(rise=3, fall=1 / 3, reach=100)
    # A trial costs a forward pass and a wait for the device. So many steps in a row may go without,
    # each promising at most this many times the gain of the last one that was tried.
    most_unchecked: int = 15
    unchecked_gain: float = 2
    # With an exact factor, solves are cheap beside forming G. So a poor step is solved for again
    # with more damping, and accelerated until it gains this share of what the model expects.
    exact_solves: int = 8
    accelerations: int = 8
    good_enough: float = 0.9
    shrink: float = 0.4
    shrinkings: int = 5
    # Less damping at the start is as good as none. Plain CG keeps more of what 0.4.0 did.
    undamped: float = 1e-5
    plain_undamped: float = 1e-9
    first_rise: float = 10  # of the damping, each time that the first step is made again
    first_tries: int = 12
    # So many examples with a target can speak for the others. On fewer, the damping is at least
    # a multiple of the typical gradient's norm, which bounds the typical step. It follows the
    # gradients down, so a fit without noise is not held back.
    enough_examples: int = 256
    short_floor: float = 0.03
    long_floor: float = 0.3  # a long solve fits its batch far more closely
    gradient_memory: float = 0.98
    # Without units, a step on a fresh batch is to remove this share of its residuals, and more for
    # each tenfold fall of the loss. One that removes none lowers the floor by a further factor.
    fitted: float = 0.07
    fitted_per_decade: float = 0.15
    shortfall: float = 0.4
    # The first batches are much of all that is known. So the share starts larger, and then is that
    # of so many batches among those so far.
    first_fitted: float = 0.4
    early_batches: float = 3
    # A loss falls far from a poor start too, and then rests on the noise. So its fall counts in
    # full only while its running geometric mean lags by so many decades. The cap forgets a plunge.
    brisk_lag: float = 0.35
    longest_lag: float = 1
    loss_memory: float = 0.92
    most_rise: float = 1000  # of that floor in an update, for the problem may have changed


@dataclass(frozen=True)
class NoisyTuning:
    """The size of the steps on many small batches. A whitened gradient has entries of about 1."""

    first_size: float = 0.015
    warm_up: int = 20
    # The size falls as the inverse root of the updates, which needs no horizon. Its square halves
    # in the first so many.
    half_life: int = 300
    enough_rows: int = 256  # a smaller batch takes a smaller step, so that its noise is no more
    # Such steps would ruin a net that has been trained. So if the first loss is under this share of
    # an untrained net's, they are smaller by the fourth root of the ratio.
    close_fit: float = 0.05
    check_period: int = 32  # reading the loss waits for the device


@dataclass(frozen=True)
class KinkTuning:
    """When a kink is suspected, and how it is followed."""

    # One is suspected when the damping has risen so far since a step last gained a brisk share of
    # the loss, or when one gains less than the least.
    suspect_rise: float = 10
    brisk_gain: float = 0.01
    least_gain: float = 1e-4
    patience: int = 10  # ordinary updates take over again after so many that have met no kink
    # Of the normals that are kept. A net with room for too few has too many kinks to rest on one.
    most_normals: int = 32
    least_normals: int = 4
    most_values: int = 2**21
    # A surplus counts from this share of the model's curvature, and up to this multiple of it.
    least_surplus: float = 0.1
    most_surplus: float = 1e4
    memory: float = 0.6  # of a normal's curvature an update later, so that steps can leave its kink
    # The damping falls after a whole step, and rises after one that was cut to a short share.
    schedule: Schedule = Schedule(rise=1.5, fall=0.5, reach=1e4)
    short_step: float = 0.2
    halvings: int = 24
    most_iterations: int = 250


CHOICE, SOLVER, STEP, KINKS = ChoiceTuning(), SolverTuning(), StepTuning(), KinkTuning()
NOISY = NoisyTuning()
