"""The file of a net, which ``docs/saving.md`` specifies."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.curvature.posterior import Posterior
from hessianfree.saving.migrations import migrate
from hessianfree.saving.objects import Builder, Describer, MissingClassError, attributes_of
from hessianfree.support import archive, validation
from hessianfree.training.learner import Learner
from hessianfree.version import FORMAT_VERSION, __version__, require_readable

FORMAT = "hessianfree"

# What the constructors set. Any other attribute is a user's own.
_USUAL = {"debug", "dtype", "shape", "n_layers", "conns", "back_conns", "offsets", "rec_layers"}
_USUAL |= {"_optimizer", "_learner", "_W_rec_params"}


def plain_part(learner: Learner) -> dict[str, Any]:
    """What the file and the pickle of a net have in common."""
    posterior = learner.current_posterior()
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "written_by": __version__,
        "kind": "RNNet" if learner.model.sequential else "FFNet",
        "conns": [list(link) for link in learner.model.links],
        "truncation": learner.truncation,
        "columns": [names and list(names) for names in learner.format.names],
        "start": {"drawn": learner.drawn, "is_default": learner.has_default_start}
        | ({"warm_up": learner.warm_up} if learner.warm_up else {}),
        "draws": learner.draws,
        "updates": learner.updates,
        "unseen": learner.unseen,
        "set_aside": learner.set_aside,
        "posterior": posterior and posterior.state(),
        "weights": learner.weights.copy(),
    }


def describe(net: Any) -> tuple[dict[str, Any], list[str]]:
    """Return a net as plain data, and the attributes of users' objects that had to be left out."""
    learner, described = net._learner, Describer()
    model, content = learner.current_model(), plain_part(learner)
    validation.require_finite("W", content["weights"])  # or the file would not open
    if learner.truncation is not None:
        model.require_causal("a truncation")  # likewise
    content |= {
        "layers": described(list(model.layers)),
        "loss": described(learner.loss),
        "optimizer": described(net.optimizer),
        "frozen": learner.frozen(),
        "rng": learner.rng if archive.is_plain(learner.rng) else None,
        "debug": bool(net.debug),
        "subclass": None,
    }
    own = {name: value for name, value in attributes_of(net).items() if name not in _USUAL}
    if own or not type(net).__module__.startswith(f"{FORMAT}."):
        content["subclass"] = described.own(net, own)
    return content, described.unsaved


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a file of a net, of any version up to this one, in the current format."""
    with refusing_damage(path):
        content = archive.read(path)
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        version = validation.whole_number("its version", content["version"], 1)
    require_readable(path, version)
    with refusing_damage(path):
        migrate(content, version)
    return content


@contextmanager
def refusing_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn whatever goes wrong inside into one error about the file."""
    try:
        yield
    except MissingClassError:
        raise
    except archive.DAMAGE as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        is_bare = os.fspath(path).endswith(".npy")
        hint = ". Give bare weights to a net as load_weights=" if is_bare else ""
        raise ValueError(
            f"{path} is not a whole file from net.save or checkpoint=: {problem}{hint}"
        ) from None


def rebuild(content: dict[str, Any], kinds: Mapping[str, Any], classes: Iterable[Any]) -> Any:
    """The inverse of `describe`, on the CPU. `kinds` are the library's classes of nets."""
    built, kind = Builder([*classes, *kinds.values()]), kinds[content["kind"]]
    layers, loss, optimizer = (built(content[name]) for name in ("layers", "loss", "optimizer"))
    options: dict[str, Any] = {"shape": layers, "conns": conns_of(content)}
    if isinstance(layers[0], nn.Recurrent):  # only sizes can make the input layer recur
        options["shape"] = [layer.size for layer in layers]
        options["layers"] = [layer.activation for layer in layers]
        options["rec_layers"] = [index for index, layer in enumerate(layers) if layer.recurs]
    if content["truncation"] is not None:
        options["truncation"] = content["truncation"]

    net = built.own(content["subclass"]) if content["subclass"] else object.__new__(kind)
    weights = content["weights"]
    dtype = weights.dtype.newbyteorder("=")
    kind.__init__(net, **options, load_weights=weights, dtype=dtype, rng=content["rng"])
    if not hasattr(loss, "batch_loss"):
        raise TypeError("its loss is not one")
    net.loss, net.optimizer, net.debug = loss, optimizer, bool(content["debug"])
    learner = net._learner
    learner.freeze(content["frozen"])
    restore_findings(learner, content)
    learner.draws = validation.whole_number("draws", content["draws"], 0)
    learner.updates = validation.whole_number("updates", content["updates"], 0)
    learner.unseen = content["unseen"]
    if (aside := content["set_aside"]) is not None:
        latest = learner.checked_vector("weights", aside["weights"])
        training, test = aside["data"]
        validation.require_finite("the weights that were set aside", latest)
        learner.set_aside = {"weights": latest, "for": aside["for"], "data": [training, test]}
    return net


def conns_of(content: dict[str, Any]) -> dict[int, list[int]]:
    """The stored connections, as the constructors take them."""
    conns: dict[int, list[int]] = {}
    for pre, post in content["conns"]:
        conns.setdefault(pre, []).append(post)
    return conns


def restore_findings(learner: Learner, content: dict[str, Any]) -> None:
    """Give a learner the stored names of its columns, its weights' origin and their posterior."""
    learner.format = learner.format.with_names(*content["columns"])
    learner.drawn, learner.warm_up = content["start"]["drawn"], content["start"].get("warm_up")
    learner.has_default_start = bool(content["start"]["is_default"])
    if posterior := content.get("posterior"):
        learner.posterior = Posterior.from_state(posterior, learner.model)


def outline(content: dict[str, Any]) -> dict[str, str]:
    """What makes a described net the same net, in words."""
    parts = {name: _in_words(content[name]) for name in ("kind", "layers", "conns", "loss")}
    return parts | {"dtype": content["weights"].dtype.name}


def _in_words(value: Any) -> str:
    match value:
        case {"class": name}:
            # A user's object may keep changing state in its attributes, and so does an optimizer.
            arguments = value.get("arguments", {}).items()
            words = (_in_words(argument) for key, argument in arguments if key != "opt")
            return f"{name}({', '.join(words)})"
        case {"@same": _}:
            return "the same object again"
        case list() | tuple():
            return f"[{', '.join(map(_in_words, value))}]"
        case np.ndarray() | np.generic():
            return _in_words(value.tolist())
    return f"{value:.12g}" if isinstance(value, int | float) else str(value)
