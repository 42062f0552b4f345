"""Who carries out a call of ``run_epochs``: one process, or all those of a communicator."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from hessianfree.objective.data import Source
from hessianfree.processes import shards
from hessianfree.processes.feed import SharedFeed
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.processes.run import SharedCheckpoint, SharedRun
from hessianfree.saving.checkpoints import CheckpointFile
from hessianfree.training.feed import Feed
from hessianfree.training.identity import DataIdentity
from hessianfree.training.loop import Checkpoint, Run
from hessianfree.training.outputs import Outputs


class Alone:
    """Turns the arguments of ``run_epochs`` into the parts of a `Run`."""

    def __init__(self, net: Any) -> None:
        self._net = net

    def training_data(self, inputs: Any, targets: Any, check: Callable[..., Source]) -> Feed:
        """The examples that ``check(inputs, targets)`` makes."""
        return Feed(self._net._learner, check(inputs, targets))

    def test_data(self, test: Any, check: Callable[..., Source]) -> Feed | None:
        """The examples that ``check(test)`` makes, if there is a test."""
        return None if test is None else Feed(self._net._learner, check(test))

    def checkpoint(self, optimizer: Any, path: Any, identity: DataIdentity) -> Checkpoint | None:
        """Where the run is saved, if anywhere. Another run's file is refused."""
        file = self._file(optimizer, path)
        if file is not None:
            if origin := file.origin():
                identity.require_same(origin[0], *origin[1])
            identity.update()
        return file

    def outputs(self, print_period: Any, plotting: bool, file_output: Any) -> Outputs:
        """What the run prints and writes."""
        return Outputs(print_period, plotting, file_output)

    def run(self, **parts: Any) -> Run:
        """The run with these fields."""
        return Run(**parts)

    def _file(self, optimizer: Any, path: Any) -> Checkpoint | None:
        return None if path is None else CheckpointFile(self._net, optimizer, path)


class Together(Alone):
    """Each process has a shard of the data, and rank 0 has the files and the screen."""

    def __init__(self, net: Any, group: ProcessGroup) -> None:
        super().__init__(net)
        self._group = group

    def training_data(self, inputs: Any, targets: Any, check: Callable[..., Source]) -> Feed:
        feed = self._feed(None if shards.has_no_rows(inputs, targets) else check(inputs, targets))
        if feed is None:
            raise ValueError("inputs must have at least one row in some process, and none has any")
        return feed

    def test_data(self, test: Any, check: Callable[..., Source]) -> Feed | None:
        is_empty = isinstance(test, list | tuple) and test and shards.has_no_rows(*test)
        feed = self._feed(None if test is None or is_empty else check(test))
        if feed is None and test is not None:
            raise ValueError("test must have at least one row in some process, and none has any")
        return feed

    def outputs(self, print_period: Any, plotting: bool, file_output: Any) -> Outputs:
        if self._group.rank:
            return Outputs(None, False, None)
        return super().outputs(print_period, plotting, file_output)

    def run(self, **parts: Any) -> Run:
        return SharedRun(**parts, group=self._group, net=self._net)

    def _file(self, optimizer: Any, path: Any) -> Checkpoint | None:
        file = super()._file(optimizer, None if self._group.rank else path)
        if self._group.any(file is not None):
            return SharedCheckpoint(self._group, file)
        if path is not None:
            raise ValueError("only rank 0 writes a checkpoint, so it must be given one too")
        return None

    def _feed(self, shard: Source | None) -> Feed | None:
        found = shards.aligned(self._group, shard)
        return None if found is None else SharedFeed(self._group, self._net._learner, *found)


@contextmanager
def taking_part(net: Any, comm: Any) -> Iterator[Alone]:
    """Yield who makes a call. With `comm`, an error inside is raised in all its processes."""
    if comm is None:
        yield Alone(net)
        return
    with closing(ProcessGroup(comm)) as group, group.together():
        yield Together(net, group)
