"""Checking the optimizer's parameter groups."""

from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple, NoReturn, Self

from torch import Tensor

from hessianfree.pytorch.backend import NUMPY_TYPES
from hessianfree.support import validation

_NAMES = "auto", "exact", "sketch", "kronecker", "diagonal", "whitening", None
_NO_RATE = "HessianFree has no learning rate (lr), for each step finds its length: use no scheduler"


class Settings(NamedTuple):
    """What every parameter group holds."""

    CG_iter: int
    damping: float
    preconditioner: str | None
    CG_tol: float

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]]) -> Self:
        """The settings as they are now, checked."""
        first, *others = (cls(*(group[key] for key in cls._fields)).checked() for group in groups)
        for other in others:
            for name, one, another in zip(cls._fields, first, other, strict=True):
                if one != another:
                    raise ValueError(
                        f"one step moves all parameter groups, so they must have the same {name}, "
                        f"not {one!r} and {another!r}"
                    )
        return first

    def checked(self) -> Self:
        """The same settings as plain Python values, or an error that names the bad one."""
        if not isinstance(self.preconditioner, str | None) or self.preconditioner not in _NAMES:
            raise ValueError(
                'preconditioner must be "auto", "exact", "sketch", "kronecker", "diagonal", '
                f'"whitening" or None, not {self.preconditioner!r}'
            )
        return self._replace(
            CG_iter=validation.whole_number("CG_iter", self.CG_iter, 1),
            damping=validation.non_negative("damping", self.damping),
            CG_tol=validation.non_negative("CG_tol", self.CG_tol),
        )


class StepChoice(NamedTuple):
    """How a step was solved for: a `Choice`, and "gauss-newton", "hessian" or "gradients"."""

    preconditioner: str | None
    iterations: int
    curvature_batch: int
    curvature: str


class Group(dict[str, Any]):
    """A parameter group that tells a scheduler why it has no rate."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(_NO_RATE if key == "lr" else key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            raise KeyError(_NO_RATE)
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def require_known_keys(group: dict[str, Any]) -> None:
    """Refuse another optimizer's numbers, such as "lr", which would do nothing. Labels may stay."""
    for key, value in group.items():
        # PyTorch adds the first itself, once an optimizer has been loaded or copied.
        if key not in ("differentiable", "weight_decay", *Settings._fields) and isinstance(
            value, Number
        ):
            raise ValueError(
                f"HessianFree has no setting {key!r}, only {', '.join(Settings._fields)}, "
                "bounds and weight_decay"
            )


def trainable(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    """The parameters that are not frozen, each once."""
    found = list(dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad))
    if len(devices := {p.device for p in found}) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the parameters must all be on one device, not on {names}")
    for parameter in found:
        if parameter.dtype.to_real() not in NUMPY_TYPES:
            raise TypeError(
                f"the parameters must be real or complex float32 or float64, not {parameter.dtype}"
            )
    return found
