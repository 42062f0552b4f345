"""The sizes of a problem, which are known before any of it is computed."""

from typing import NamedTuple, Self

from hessianfree.nn.coordinates import Coordinates
from hessianfree.nn.model import Model, Site
from hessianfree.nn.parameters import Block
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.data import Dataset, Source
from hessianfree.objective.episodes import Episodes
from hessianfree.objective.smoothness import has_kinks
from hessianfree.objective.terms import BalancedTerm, PenaltyTerm, SoftmaxCrossEntropyTerm

# Found on images from 48x48 to 128x128. Independent pixels would have 1.
_PIXEL_EXPONENT = 0.6


class Capabilities(NamedTuple):
    """The shortcuts that an objective allows. An open loop or a user's method allows none."""

    #: Whether its curvature is the one that the layers' factors describe.
    factor: bool = True
    #: Whether some of its examples can stand for all in the curvature.
    sample: bool = True
    #: Whether it computes faster at a lower precision.
    round: bool = True
    #: Whether a step may go unchecked, with nobody waiting for the loss after it.
    skip_trials: bool = True

    @classmethod
    def none(cls) -> Self:
        """No shortcuts at all."""
        return cls(False, False, False, False)

    @classmethod
    def of(cls, data: Source) -> Self:
        """Those of training on `data`. Feedback amplifies rounding, and any poor step."""
        if isinstance(data, Episodes):
            return cls(round=False, skip_trials=False)
        return cls() if isinstance(data, Dataset) else cls.none()


class Sizes(NamedTuple):
    """What an optimizer chooses its methods from."""

    weights: int
    units: int
    #: In the data set, and in a batch of it.
    examples: int
    batch: int
    #: Of an example; on average, if sequences are worked in groups of about one length.
    steps: int
    #: At most this many of one example's values have curvature.
    residuals: int
    #: Whether a step's outputs depend on earlier steps.
    remembers: bool
    can: Capabilities
    #: At how many steps an example has a target, on average.
    targets: float = 1.0
    #: At how many pixels a weight is used, on average.
    sharing: float = 1.0
    #: The pixels of the output.
    pixels: int = 1
    drops: bool = False
    #: Whether a batch is worked in chunks, or by several processes.
    is_split: bool = False
    #: Whether the loss may not be smooth in the weights.
    has_kinks: bool = False
    #: Those to take steps in, if the data is in units that do not suit ``W`` itself.
    coordinates: Coordinates | None = None
    #: Whether the data has been measured, so that those, or else ``W``, are known to be standard.
    is_standard: bool = False
    #: The matrices that the weights make up, if they are known.
    blocks: tuple[Block, ...] = ()
    #: The loss of a net that has learnt nothing, as the optimizer sees it; 0 if that is not known.
    usual_loss: float = 0.0

    @classmethod
    def of(cls, model: Model, criterion: Criterion, data: Source, batch: int) -> Self:
        """Measure a problem."""
        steps = data.steps or 1
        with_targets = data.steps_with_targets if isinstance(data, Dataset) else steps
        steps_at: dict[Site, int] = {}
        for term in criterion.terms:
            if isinstance(term, PenaltyTerm | BalancedTerm | SoftmaxCrossEntropyTerm):
                counted = with_targets if getattr(term, "target", None) is None else steps
                steps_at[term.site] = max(counted, steps_at.get(term.site, 0))
        if criterion.calls_user_loss:  # it may read any layer
            steps_at |= {Site(layer): steps for layer in range(1, len(model.layers))}
        uses = sum((b.stop - b.start) * model.shapes[k[1]].pixels for k, b in model.blocks.items())
        return cls(
            weights=model.size,
            units=sum(shape.units for shape in model.shapes),
            examples=len(data),
            batch=min(batch, len(data)),
            steps=steps,
            residuals=sum(model.shapes[site.layer].units * n for site, n in steps_at.items()),
            remembers=model.remembers,
            can=Capabilities.of(data),
            targets=data.targets_per_example if isinstance(data, Dataset) else steps,
            sharing=uses / model.size,
            pixels=model.shapes[-1].pixels,
            drops=model.drops,
            has_kinks=has_kinks(model, criterion),
            blocks=tuple(model.blocks.values()),
        )

    @property
    def is_full_batch(self) -> bool:
        """Whether every update sees all the examples."""
        return self.batch == self.examples

    @property
    def worth(self) -> float:
        """How many plain examples one counts as, if its output is an image."""
        return self.pixels**_PIXEL_EXPONENT

    @property
    def product_flops(self) -> float:
        """About how much arithmetic one curvature product takes."""
        return 8.0 * self.weights * self.sharing * self.batch * self.steps
