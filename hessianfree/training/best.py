"""The weights with the lowest test error, and which weights a run leaves the net with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree.backend.mirror import Snapshot
from hessianfree.loss_funcs import LossFunction
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.fingerprints import checksum
from hessianfree.training.held_out import HeldOutRows
from hessianfree.training.history import START, History
from hessianfree.training.learner import Learner


class Fallback:
    """The weights that did best on the held-out rows, in case the latest do clearly worse."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._weights: Snapshot | None = None
        self._lowest = self._latest = 0.0
        self.epoch: int | None = None

    @property
    def weights(self) -> Snapshot | None:
        """Those to end the run with, in place of the latest; None if the latest will do."""
        is_worse = self._latest > self._lowest + tuning.HELD_OUT.tolerance * abs(self._lowest)
        return self._weights if is_worse else None

    def offer(self, error: float, epoch: int, uncertainty: float = 0) -> None:
        """Take in the error of the learner's weights."""
        self._latest, learner = error - tuning.HELD_OUT.doubt * uncertainty, self._learner
        if self._weights is None or error < self._lowest:
            self._lowest, self.epoch = error, epoch
            self._weights = Snapshot.of(learner.backend, learner.device_weights())

    def forget(self) -> None:
        """Let only later weights compete."""
        self._weights = None

    def state(self) -> dict[str, Any] | None:
        """What `restore` takes."""
        if self._weights is None:
            return None
        errors = [self._lowest, self._latest]
        return {"weights": self._weights.host(), "errors": errors, "epoch": self.epoch}

    def restore(self, state: dict[str, Any] | None) -> None:
        """The inverse of `state`."""
        if state is not None:
            self._weights = Snapshot(self._learner.checked_vector("weights", state["weights"]))
            (self._lowest, self._latest), self.epoch = map(float, state["errors"]), state["epoch"]


class BestWeights:
    """Keeps a learner's best weights, and if it `restores`, ends the run with them.

    With a test, calls then add up as epochs do. The weights that a call starts from compete for
    the best, so it returns no worse a model. Its last weights are set aside for the next call to go
    on from, which otherwise could never cross a rise in the test error.

    If `restores` is None, the same holds of the `fallback` and the held-out rows.
    """

    def __init__(
        self,
        learner: Learner,
        data: Feed,
        test: Feed | None,
        test_err: LossFunction | None,
        held_out: HeldOutRows,
        restores: bool | None,
    ) -> None:
        self._learner, self._data, self._test, self._test_err = learner, data, test, test_err
        self._held_out, self._restores = held_out, restores
        self._spans_calls = bool(restores) and test is not None
        self.fallback = Fallback(learner)
        self._epoch: int | None = None
        self._is_outdated = False
        self._samples: list[Any] = []

    @property
    def falls_back(self) -> bool:
        """Whether held-out rows choose the weights. Rows that were learnt favour early ones."""
        return self._restores is None and self._held_out.are_unseen

    @property
    def replaces_latest(self) -> bool:
        """Whether the `model` may be other than the learner's weights."""
        return self._choice()[0] is not None

    def know_data(self) -> None:
        """Take the fingerprints that weights are set aside with, once any rows are held out."""
        feeds, has_aside = (self._data, self._test), self._learner.set_aside is not None
        if any(self._data.gather(self._spans_calls or self.falls_back or has_aside)):
            self._samples = [feed and feed.fingerprint("sample") for feed in feeds]

    def start(self, will_train: bool) -> None:
        """Begin a run that has no checkpoint to go on from."""
        learner, competes = self._learner, self._spans_calls or self.falls_back
        if competes and not self._data.gather(learner.has_drawn_weights())[0]:
            if self._test is None:
                self.fallback.offer(self._held_out.queue_error()(), START)
            else:
                self.offer(self._test.scores([self._test_err])[0], START)
        if will_train:
            latest, learner.set_aside = self._weights_set_aside(), None
            if latest is not None:
                learner.weights.host()[...] = latest

    def offer(self, error: float, epoch: int) -> None:
        """Keep the learner's weights, if their test error is the lowest."""
        learner = self._learner
        if learner.best_error is None or self._is_outdated or error < learner.best_error:
            learner.best_error, self._epoch, self._is_outdated = error, epoch, False
            learner.best_weights = Snapshot.of(learner.backend, learner.device_weights())

    def model(self) -> np.ndarray:
        """A copy of the weights that the run would leave, if it ended now."""
        best = self._choice()[0]
        return self._learner.weights.copy() if best is None else np.array(best.host())

    @contextmanager
    def following_edits(self) -> Iterator[None]:
        """If a callback changes what the test error means inside, earlier ones no longer count."""
        before = self._meaning()
        yield
        if self._spans_calls and any(self._data.gather(self._meaning() != before)):
            self._is_outdated = True

    @contextmanager
    def restored_after(self, history: History) -> Iterator[None]:
        """Leave the learner with the `model`, however the run inside ends."""
        has_diverged = False
        try:
            yield
        except OverflowError as error:
            has_diverged = True
            if self._restores and self._learner.best_weights is not None:
                error.add_note("W has since been set to the best weights of the run")
            raise
        finally:
            if self.replaces_latest:
                sets_aside = (self._spans_calls or self.falls_back) and not has_diverged
                self._leave_best(history, sets_aside)

    def state(self) -> dict[str, Any]:
        """What it has beside the learner's state."""
        return {"epoch": self._epoch, "is_outdated": self._is_outdated}

    def restore(self, state: dict[str, Any]) -> None:
        """The inverse of `state`."""
        self._epoch, self._is_outdated = state["epoch"], bool(state["is_outdated"])

    def _choice(self) -> tuple[Snapshot | None, int | None]:
        """The weights to end with, unless they are the latest, and their epoch."""
        if self._restores:
            return self._learner.best_weights, self._epoch
        return self.fallback.weights if self.falls_back else None, self.fallback.epoch

    def _leave_best(self, history: History, sets_aside: bool) -> None:
        learner, best = self._learner, self.model()
        weights = learner.weights.host()
        if np.array_equal(weights, best):
            return
        latest, weights[...] = weights.copy(), best
        history.restored_epoch = self._choice()[1]
        if sets_aside and np.isfinite(latest).all():
            learner.set_aside = {"weights": latest, "for": checksum(weights), "data": self._samples}

    def _weights_set_aside(self) -> np.ndarray | None:
        """The last call's, unless the user has changed or frozen weights, or has another task."""
        aside, weights = self._learner.set_aside, self._learner.weights.host()
        if aside is None or aside["for"] != checksum(weights):
            return None
        # One in common is enough: a loop may shuffle or stream the rows, or test now and then.
        pairs = zip(self._samples, aside["data"], strict=True)
        is_same_task = any(now is not None and now == before for now, before in pairs)
        frozen = self._learner.frozen()
        moves_frozen = frozen is not None and (aside["weights"] != weights)[frozen].any()
        return aside["weights"] if is_same_task and not moves_frozen else None

    def _meaning(self) -> Any:
        """What the test error depends on beside the weights, as far as that can be seen."""
        if not self._spans_calls:
            return None
        assert self._test is not None
        measure = self._test_err or self._learner.loss
        return repr(measure), list(map(repr, self._learner.activations)), self._test.steps
