"""What a pickle holds in place of a net's learner: the plain data of its file, and a little more.

The layers, the nonlinearities and the loss are pickled as the objects that they are, because users
may hold them too, and may have written them.
"""

import copyreg
import threading
from typing import Any

import numpy as np

from hessianfree.backend import Mirror
from hessianfree.backend.mirror import Snapshot
from hessianfree.nn import blueprint
from hessianfree.nn.model import Model
from hessianfree.saving import nets
from hessianfree.saving.migrations import Content, migrate
from hessianfree.training.learner import Learner
from hessianfree.version import require_readable

# What the content has under the learner's own names.
_ATTRIBUTES = ["loss", "activations", "mask", "truncation", "draws", "set_aside", "epoch"]
_ATTRIBUTES += ["updates", "unseen", "best_error", "use_gpu", "memory_limit"]

_opening = threading.RLock()


def _reduce(learner: Learner) -> tuple[Any, ...]:
    with learner.lock.taken():
        content = nets.plain_part(learner) | {name: getattr(learner, name) for name in _ATTRIBUTES}
        content["layers"], content["rng"] = list(learner.model.layers), learner.rng
        content["best_weights"] = learner.best_weights and learner.best_weights.host()
    return learner.net._unpickled_learner, (content,)


def unpickled(net: Any, content: Content, shell: Any = None) -> Learner:
    """The inverse of pickling a learner. `shell` is an empty object that is to become it."""
    require_readable("the pickle of this net", content["version"])
    migrate(content, content["version"])
    content["weights"] = np.array(content["weights"])  # joblib may have mapped it from a file
    shell = _Unopened.__new__(_Unopened) if shell is None else shell
    object.__setattr__(shell, "__dict__", {"net": net, "content": content})
    object.__setattr__(shell, "__class__", _Unopened)
    return shell


class _Unopened:
    """Becomes a `Learner` at its first use.

    A layer or a nonlinearity that refers to its net may be empty until the whole pickle is read.
    """

    def __getattribute__(self, name: str) -> Any:
        _open(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _open(self)
        setattr(self, name, value)


def _open(shell: Any) -> None:
    with _opening:
        if type(shell) is _Unopened:  # unless another thread was first
            learner = _built(**object.__getattribute__(shell, "__dict__"))
            object.__setattr__(shell, "__dict__", vars(learner))
            object.__setattr__(shell, "__class__", Learner)


def _built(net: Any, content: Content) -> Learner:
    layers, weights, best = content["layers"], content["weights"], content["best_weights"]
    conns = blueprint.parse_conns(nets.conns_of(content), len(layers))
    model = Model(layers, conns, sequential=content["kind"] == "RNNet")
    learner = Learner(net, model, weights.dtype, content["rng"], use_gpu=False)
    learner.weights = Mirror(weights)
    learner.best_weights = None if best is None else Snapshot(best)
    nets.restore_findings(learner, content)
    for name in _ATTRIBUTES:
        setattr(learner, name, content[name])
    return learner


copyreg.pickle(Learner, _reduce)
copyreg.pickle(_Unopened, _reduce)  # type: ignore[arg-type]
