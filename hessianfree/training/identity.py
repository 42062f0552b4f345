"""Telling the checkpoint of this run's data from that of other data."""

from typing import Any

from hessianfree.loss_funcs import LossFunction
from hessianfree.training.feed import Feed


class DataIdentity:
    """The fingerprints of a run's data, at its start and now: a curriculum may reshape a plant."""

    def __init__(self, data: Feed, test: Feed | None, test_err: LossFunction | None) -> None:
        self._feeds = {"training": data, "test": test}
        self._measure = type(test_err).__name__
        #: What a checkpoint keeps. All processes `update` it, so that one can save it alone.
        self.first: dict[str, Any] = {}
        self.latest: dict[str, Any] = {}
        #: Whether the batches that a checkpoint has left are batches of this data.
        self.fits_batches = True

    def update(self) -> None:
        """Take the fingerprints. Only the first time reads the examples."""
        self.latest = {
            name: feed and {"method": "rows", "value": feed.fingerprint("rows")}
            for name, feed in self._feeds.items()
        } | {"test_err": self._measure}
        self.first = self.first or self.latest

    def require_same(self, path: str, first: dict[str, Any], latest: dict[str, Any]) -> None:
        """Refuse the checkpoint with these fingerprints, unless it is of this data."""
        if difference := self._difference(latest):
            if self._difference(first):
                raise ValueError(
                    f"{path} is the checkpoint of another run: its {difference}. To start afresh, "
                    "name another file. To go on from its weights, train the net that "
                    f"hf.load({path!r}) gives, with another file as checkpoint"
                )
            self.fits_batches = False
        if first["training"]["method"] == "rows":
            self.first = first

    def _difference(self, stored: dict[str, Any]) -> str | None:
        for name, feed in self._feeds.items():
            if not _matches(feed, stored[name]):
                return f"{name} data differs"
        return None if stored["test_err"] == self._measure else "test_err differs"


def checked_fingerprints(stored: dict[str, Any]) -> dict[str, Any]:
    """Those from a file. If they are damaged, this raises one of the errors that say so."""
    training, test = (
        None if each is None else {"method": each["method"], "value": each["value"]}
        for each in (dict(stored["training"]), stored["test"])
    )
    return {"training": training, "test": test, "test_err": stored["test_err"]}


def _matches(feed: Feed | None, stored: dict[str, Any] | None) -> bool:
    if feed is None or stored is None:
        return feed is None and stored is None
    return bool(feed.fingerprint(stored["method"]) == stored["value"])
