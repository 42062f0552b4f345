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
    # Whitened steps shrink instead, and their batches stay. Those are this share of all the rows,
    # within bounds, and smaller by a power of how often a weight is used in each, to cost no more.
    whitened_share: float = 1 / 48
    whitened_rows: tuple[int, int] = 256, 4096
    sharing_exponent: float = 0.25
    # Their rows are mixed once. Each epoch then cuts them into other pieces, at least so many and
    # so many for each batch, and shuffles those.
    shuffled_pieces: int = 4096
    pieces_per_batch: int = 32
    # Each average reaches back over about the last 1 / recency of the updates. A classifier does
    # best with the longest, and a precise fit with the shortest. One takes in the weights whenever
    # they would count for the least share of it.
    recencies: tuple[int, ...] = 4, 16, 64
    least_share: float = 0.1
    # They are compared whenever this share of the updates is new: on the held-out rows, or else on
    # so many of the others.
    comparison_spacing: float = 0.05
    compared_rows: int = 4096
    # Where an exact fit exists, the latest weights come to have this many times an average's error.
    # Halving the steps each time makes the error fall geometrically.
    most_noise: float = 20
    epochs: int = 100  # the default `max_epochs`, without a `max_time`
    target_share: float = 1e-6  # the default `target_err`, as a share of the size of the loss
    # A controller can bring a plant to rest on its goal. It has, with this share of all the digits.
    goal_digits: float = 0.7
    overfitting_grace: int = 11
    overfitting_span: int = 9
    stall_span: int = 20
    stall_roundings: int = 4


@dataclass(frozen=True)
class HeldOutTuning:
    """How many rows are held out, and when their best weights replace the latest."""

    # A mean over fewer rows is too noisy to steer by, and more than the most add only cost.
    share: float = 1 / 32
    least: int = 250
    most: int = 8000
    most_share: float = 0.07  # if the least are more than this, all rows are trained on
    # Of rows with so many targets each, that share is held out even if it is only so few.
    wide: int = 16
    least_wide: int = 16
    leeway: float = 0.5  # by this share the count may change, to leave batches of one size
    # The lowest of many noisy errors is partly luck, so the latest may be this share above it,
    # and so many standard errors more.
    tolerance: float = 0.03
    doubt: float = 3
    most_over_half: float = 1.3  # a mean further above that of the better half is due to outliers


@dataclass(frozen=True)
class ConvergenceTuning:
    """When a run has nothing more to gain."""

    least_gain: float = 0.002  # as a share of the error
    # Gains come ever more slowly, so the wait for one is this share of all the updates so far. It
    # is also long enough for an automatic decay, which moves once an epoch, to take effect.
    idle_share: float = 0.5
    least_epochs: int = 20
    least_updates: int = 300
    least_whitened_updates: int = 2000  # they are quick, and gain slowly as their size falls
    least_explained: float = 0.1  # of the targets' variance; a net with less is on a plateau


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
class MemoryTuning:
    """The start and the structural damping of recurrent tanh layers."""

    # Over so many steps from one target to the next, the usual start forgets all but a trace. Slow
    # units sum their inputs, so their weights shrink by this over those steps. The others fade
    # quickly, so that their features are not blurred by the past.
    least_lag: int = 30
    summed_gain: float = 3
    fading: float = 0.5
    # Slow units hinder a task that needs none. Such is one where a linear fit to the last steps, or
    # a quadratic one to fewer, explains a share of the targets, and older spans add under another.
    recent_steps: int = 8
    multiplied_steps: int = 4
    older_spans: int = 4
    recent_share: float = 0.15
    older_share: float = 0.05
    fitted_targets: int = 2000
    fitted_values: int = 2**19
    # Structural damping gets such a net off its plateau, and on sequences of so many steps it keeps
    # the first updates from making the dynamics chaotic. Otherwise it gains nothing, and it slows a
    # close fit, so it ends once the loss is this share of an untrained net's.
    least_steps: int = 1000
    damping: float = 1 / 30
    damped_until: float = 0.1


@dataclass(frozen=True)
class DecayTuning:
    """How ``weight_decay="auto"`` follows the generalisation gap on held-out rows."""

    # MacKay's fixed point has 1. With as many weights as rows, test errors ask for this much, and
    # with fewer, for less by the root of their ratio.
    gap_factor: float = 3
    # A gap can hide in its own standard error, so a regression's is at least so many of those. That
    # waits until the loss is this share of an untrained net's, because a plateau needs no decay.
    least_gap: float = 1.5
    plateau: float = 0.5
    widest_gap: float = 4  # in training losses; no decay mends the errors of extrapolation
    # Under a cross-entropy the training rows are soon separated, and a penalty only rescales the
    # logits. Noise in weights that keep shrinking does more. Its rate is this multiple of how far
    # the gap, as a share of the held-out loss, is above the least.
    shrinkage: float = 1.6
    least_memorised: float = 0.3
    chance: float = 3  # standard errors, up to which the first epoch's gap is put down to chance
    # The gap is noisy, so an epoch moves the level's logarithm by this share of the way, and the
    # way counts as a factor of at most `reach`.
    rate: float = 0.5
    reach: float = 4
    least_share: float = 0.05  # of what the gap asks for; the level starts there
    # A CUDA graph freezes the strength, which so waits until the level is this factor away.
    step: float = 1.5
    # A gap that is only chance does not close as the weights shrink, so the decay would grow for
    # ever. Above this level, it starts again if the outputs vary by less than this share of the
    # targets' spread. Below, looking is not worth a pass.
    emptying: float = 1e-3
    least_output: float = 0.05


@dataclass(frozen=True)
class SearchTuning:
    """How ``weight_decay="auto"`` goes by the evidence, whose differences are in nats."""

    # Fewer targets cannot tell noise from a function, and fewer weights for each fit little noise.
    least_values: int = 10
    least_weights: float = 0.02
    # Without decay, the evidence is measured after so many epochs, and then each time that they
    # have grown by a factor: the larger after a brisk gain per target. A sudden fall of loss has
    # it measured at once.
    first_check: int = 4
    spacing: float = 1.3
    brisk_spacing: float = 2
    brisk_gain: float = 0.1
    sudden_fall: float = 30
    # Noise is being fitted when the evidence has fallen by the least, and by so much per target.
    # It also falls on a plateau, where the loss is still this share of that at the first check.
    least_fall: float = 5
    fall: float = 0.03
    plateau_fall: float = 0.1
    plateau: float = 0.5
    # The run without decay has lost its second chance after a fall that no plateau costs; or, off a
    # plateau, when it is so many times as old as it was at the start of the search.
    hopeless_fall: float = 0.3
    retry: int = 4
    # What nearest neighbours explain is no noise, but for so many standard errors. So few targets
    # show nothing of the kind, and are taken to have at least this share of signal.
    neighbour_errors: float = 3.5
    few_values: int = 16
    assumed_share: float = 0.5
    # A net has memorised its data with so many effective parameters per target, or with a summed
    # cross-entropy of less than so much for each.
    interpolated: float = 0.9
    separated: float = 0.5
    # An estimate counts little more than so many, however many there are. A net with a weight for
    # each target is then taken to memorise: even without noise, a decay that falls with the loss
    # gives it a far smoother fit. A smaller net would be held back from a precise one.
    countable: int = 350
    # The strength climbs by this factor, at most until so few parameters are left.
    stride: float = 3
    least_determined: float = 1
    # The Gaussian posterior covers only one of the many ways in which hidden units can give a
    # function, and so favours an empty net. A stage that loses most of the effective parameters
    # must gain this much for each.
    parameter_credit: float = 1 / 3
    # The test error is lowest near so many times MacKay's re-estimate.
    over_estimate: float = 4
    # A stage takes from so many to so many epochs: until one gains under a nat, or this per target.
    stage_epochs: tuple[int, int] = 3, 8
    settled_gain: float = 0.002
    # Less evidence than this, with so much for each effective parameter, may be an accident.
    margin: float = 2
    margin_per_parameter: float = 0.02
    same_loss: float = 1e-3  # tensor cores round a loss by less
    # The spectrum is exact up to so many rows of the Gram matrix and a cost of so many products.
    # Either that or an estimate is on at most so many rows and activations.
    exact_side: int = 600
    exact_products: int = 200
    most_rows: int = 5000
    most_activations: int = 2**25
    # An estimate takes ever more products, until the last half have changed it by less than so much
    # per target. A close fit with about as many weights as targets needs all; more gain it little.
    products: tuple[int, ...] = 25, 50, 100, 200
    settled: float = 0.02


@dataclass(frozen=True)
class HorizonTuning:
    """The shorter horizons on which a new controller starts."""

    # Each is twice the last, so together they cost about as much as `updates` on the whole.
    updates: int = 5
    # On too short a one, the plant hardly answers, and the net learns gains that are far too high.
    most_halvings: int = 4
    least_steps: int = 5
    most_rounds: int = 24  # a horizon that overflows leads back to the one before
    # The first commands shrink by a factor, while that leaves at most this share of the loss.
    shrink: float = 0.1
    calmer: float = 0.5
    most_shrinkings: int = 8


@dataclass(frozen=True)
class PosteriorTuning:
    """How the Laplace approximation bounds its time and memory."""

    # An exact covariance of so many weights takes 25 MB, and about a second to factor.
    exact_weights: int = 2500
    # A chunk takes about so many arrays like its activations, and at most so many numbers in all.
    # Under a memory limit it gets this share, and an exact covariance as much again.
    arrays: int = 16
    chunk_values: int = 2**24
    limit_share: float = 0.25
    # Beside K-FAC, the effective parameters are counted exactly among so few targets, and otherwise
    # from so many products. So many more show how many K-FAC itself has counted.
    exact_side: int = 1200
    products: int = 100
    trace_samples: int = 8
    # Its factors come from so many backward passes with random signs, if there are several outputs.
    factor_samples: int = 4
    # So many rows, steps or pixels, of no fewer examples than these, show how the targets share
    # the effective parameters, and a classifier's gain.
    excerpt_rows: int = 1000
    least_examples: int = 16
    # An estimator takes the curvature from the rows that so much arithmetic allows, but from enough
    # to determine every weight. With more rows than that, the bars are nearly all noise.
    # It is exact only for so many weights, which keeps that a small part of a fit.
    quick_exact_weights: int = 1200
    quick_flops: float = 1e10
    residuals_per_weight: int = 10
    quick_rows: int = 10_000


LOOP, DATA, DECAY, SEARCH = LoopTuning(), DataTuning(), DecayTuning(), SearchTuning()
HELD_OUT, CONVERGENCE = HeldOutTuning(), ConvergenceTuning()
HORIZONS, MEMORY, POSTERIOR = HorizonTuning(), MemoryTuning(), PosteriorTuning()
