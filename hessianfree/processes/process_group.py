"""Exchanges between processes that cannot hang.

Every exchange starts with a roll call, which is always the same small reduction. A process that has
failed answers the next one, whichever that is, with its error instead of its data.
"""

import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.processes.buffers import PIECE, Buffers, is_cuda_aware
from hessianfree.processes.errors import Report
from hessianfree.support import extras
from hessianfree.support.launchers import EVERYWHERE

Value = TypeVar("Value")


class _Purpose(IntEnum):
    END, COMPARE, GATHER, TELL, ALL_REDUCE, SPREAD, FAILURE = range(7)


class _FailedElsewhere(BaseException):
    """Unwinds a process whose partner has failed. No handler of ordinary errors stops it."""


class ProcessGroup:
    """The processes of a communicator. All must make the same calls, inside `together`.

    Attributes
    ----------
    rank, size : int
    culprit : int
        The lowest rank that failed, once one has.
    """

    def __init__(self, comm: Any) -> None:
        MPI = extras.require("mpi4py.MPI", "comm=")
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        self._mpi = MPI
        self._comm = comm.Dup()  # so that the program's own messages cannot meet ours
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.culprit = 0
        self._buffers: Buffers | None = None
        self._has_heard_of_failure = False

    def close(self) -> None:
        """Free the communicator."""
        self._comm.Free()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise in every process what any raises inside. They are in step again afterwards."""
        self._has_heard_of_failure = False
        try:
            yield
            self._exchange(_Purpose.END)
        except _FailedElsewhere:
            error = self._share_error(None)
        except BaseException as own:
            self._share_error(own)
            raise
        else:
            return
        raise error from None

    def any(self, holds: bool) -> bool:
        """Whether something holds in any process."""
        return self._exchange(_Purpose.COMPARE, number=holds)[1] > 0

    def differ(self, number: float) -> bool:
        """Whether the processes have different numbers."""
        least, most = self._exchange(_Purpose.COMPARE, number=number)
        return least != most

    def gather(self, value: Value) -> list[Value]:
        """The value of each process."""
        own, found = pickle.dumps(value), list[bytes]()
        self._exchange(_Purpose.GATHER, lambda: found.extend(self._comm.allgather(own)))
        return list(map(pickle.loads, found))

    def tell(self, value: Value, root: int = 0) -> Value:
        """The value of one process."""
        own, found = pickle.dumps(value if self.rank == root else None), list[bytes]()

        def send() -> None:
            while not found or len(found[-1]) == PIECE:  # only the last piece is short
                start = len(found) * PIECE
                found.append(self._comm.bcast(own[start : start + PIECE], root))

        self._exchange(_Purpose.TELL, send)
        return pickle.loads(b"".join(found))

    def all_reduce(self, backend: Backend, array: Array) -> None:
        """Replace an array with its sum over the processes, which is the same in all to the bit."""
        in_place = self._mpi.IN_PLACE
        self._send(_Purpose.ALL_REDUCE, backend, array, lambda x: self._comm.Allreduce(in_place, x))

    def spread(self, backend: Backend, array: Array, root: int = 0) -> None:
        """Replace an array with that of one process."""
        self._send(_Purpose.SPREAD, backend, array, lambda x: self._comm.Bcast(x, root))

    def _send(
        self, purpose: _Purpose, backend: Backend, array: Array, send: Callable[[Any], None]
    ) -> None:
        self._buffers = self._buffers or Buffers(is_direct=not self.any(not is_cuda_aware()))
        with self._buffers.lent(backend, array) as pieces:

            def send_all() -> None:
                for piece in pieces:
                    send(piece)

            self._exchange(purpose, send_all, array.size * array.dtype.itemsize)

    def _exchange(
        self,
        purpose: _Purpose,
        send: Callable[[], None] = lambda: None,
        size: int = 0,
        number: float = 0,
    ) -> tuple[float, float]:
        """Call the roll, and `send` if all is well. Return the least and the greatest `number`."""
        own = np.array([[purpose, size, number]], float) * [[-1], [1]]
        extremes = np.full_like(own, math.nan)
        try:
            self._comm.Allreduce(own, extremes, self._mpi.MAX)
        finally:  # even if a signal's handler raises after the wait, for the others go on
            least, most = (-extremes[0]).tolist(), extremes[1].tolist()
            self._has_heard_of_failure = most[0] == _Purpose.FAILURE
            if is_in_step := least[:2] == most[:2]:
                send()
        if self._has_heard_of_failure and purpose is not _Purpose.FAILURE:
            raise _FailedElsewhere
        if not is_in_step and not self._has_heard_of_failure:
            raise RuntimeError(
                "the processes are out of step. They must compute alike: give them the same "
                "preconditioner and loss, the same kind of CPU or GPU, and as many BLAS threads"
            )
        return least[2], most[2]

    def _share_error(self, own: BaseException | None) -> BaseException:
        """Return this process's error, or else the culprit's."""
        if not self._has_heard_of_failure:
            self._exchange(_Purpose.FAILURE)
        reports = self._comm.allgather(None if own is None else Report.of(own))
        self.culprit = next(rank for rank, report in enumerate(reports) if report)
        error = reports[self.culprit].rebuilt(self.culprit) if own is None else own
        vars(error)[EVERYWHERE] = True
        return error
