"""Training in several processes, each of which makes and holds only its own rows."""

import numpy as np

from hessianfree import nn
from hessianfree.ffnet import FFNet
from hessianfree.support import extras
from hessianfree.training import History

_JOINTS = 4


def processes(
    rows: int = 100_000, epochs: int = 40, use_gpu: bool = False, checkpoint: str | None = None
) -> History:
    """Learn where the tip of a jointed arm is, from its angles. Start it with ``mpiexec``.

    Parameters
    ----------
    rows : int
        In all processes together. Each epoch is one update on all of them.
    epochs : int
    use_gpu : bool
    checkpoint : str, optional
        A file to save to, and to go on from.

    Returns
    -------
    History
    """
    comm = extras.require("mpi4py.MPI", "this demo").COMM_WORLD
    rng = np.random.default_rng(comm.rank)
    training, test = (
        _poses(rng, len(range(comm.rank, total, comm.size))) for total in (rows, rows // 10 + 1)
    )
    layers = [nn.Input(_JOINTS), nn.Dense(64, "tanh"), nn.Dense(64, "tanh"), nn.Dense(2)]
    net = FFNet(layers, use_gpu=use_gpu, rng=0)
    history = net.run_epochs(
        *training,
        max_epochs=epochs,
        minibatch_size=None,
        test=test,
        checkpoint=checkpoint,
        comm=comm,
    )
    if comm.rank == 0 and history.seconds:
        miss = np.sqrt(2 * history.test_error[-1])
        print(f"{rows:,} rows, {comm.size} process(es): in links, the tip is off by {miss:.4f}")
    return history


def _poses(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    angles = rng.uniform(-1.5, 1.5, (count, _JOINTS))
    headings = angles.cumsum(axis=1)
    return angles, np.stack([np.cos(headings).sum(axis=1), np.sin(headings).sum(axis=1)], axis=1)
