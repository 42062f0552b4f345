"""What the processes of a run must have in common, and what such a run cannot have."""

import pickle
import socket
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.optimizers.base import stepper_of
from hessianfree.optimizers.state import settings_of
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.saving import nets
from hessianfree.support.overrides import is_overridden

# They see only one process's rows, and need not give sums over those.
_BATCH_METHODS = "cache_minibatch", "error", "calc_grad", "calc_G", "GPU_calc_G"


def require_summable(net: Any, optimizer: Any) -> None:
    """Refuse a user's code that would work on one process's batch as if it were the whole."""
    replaced = [(net, name) for name in _BATCH_METHODS if is_overridden(net, name)]
    if method := stepper_of(optimizer).traits().replaced_method:
        replaced.append((optimizer, method))
    if replaced:
        owner, name = replaced[0]
        raise TypeError(
            f"{type(owner).__name__} has its own {name}, which would see only one process's rows, "
            "so it cannot be used with comm=. Your own losses, nonlinearities, layers, plants, "
            "preconditioners and forward can"
        )


def require_alike(
    group: ProcessGroup, net: Any, optimizer: Any, arguments: Mapping[str, Any]
) -> None:
    """Refuse nets, optimizers or other arguments that differ between the processes."""
    learner, content = net._learner, nets.describe(net)[0]
    settings = {
        **nets.outline(content),
        "use_gpu": learner.use_gpu,
        "choice of precisions": [str(each) for each in learner.backend.precisions()],
        "truncation": content["truncation"] and list(content["truncation"]),
        "mask": content["frozen"],
        "replacement of forward": is_overridden(net, "forward"),
        "optimizer": type(optimizer).__name__,
        **settings_of(optimizer),
        **arguments,
    }
    first, *others = group.gather({name: _in_words(value) for name, value in settings.items()})
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"all processes must have the same {name}, but rank 0 has "
                    f"{first.get(name, 'the default')} and rank {rank} has "
                    f"{other.get(name, 'the default')}"
                )


def share_state(group: ProcessGroup, optimizer: Any) -> None:
    """Let every optimizer go on from where rank 0's stands."""
    stepper = stepper_of(optimizer)
    state = stepper.state_dict()
    if state is not None and group.differ(zlib.crc32(pickle.dumps(state))):
        stepper.load_state_dict(group.tell(state))


def warn_of_idle_gpus(group: ProcessGroup, backend: object) -> None:
    """Warn if processes share a GPU on a machine that has one to spare."""
    if not isinstance(backend, GpuBackend):
        return
    host, visible = socket.gethostname(), cuda().driver.Device.count()
    card = backend.device.context.get_device().pci_bus_id() if visible > 1 else None
    cards = [each for machine, each in group.gather((host, card)) if machine == host]
    if any(group.gather(len(set(cards)) < min(len(cards), visible))) and group.rank == 0:
        warnings.warn(
            "some processes share a GPU while another is idle: import mpi4py before the first net "
            "is built, or give each process its own CUDA_VISIBLE_DEVICES",
            RuntimeWarning,
            stacklevel=2,
        )


def _in_words(value: Any) -> str:
    if value is None or isinstance(value, str | bool | list):
        return str(value)
    if isinstance(value, int | float | np.number):
        return f"{value:.15g}"
    if isinstance(value, np.ndarray | tuple):
        return f"{np.size(value)} values with the hash {zlib.crc32(np.asarray(value).tobytes()):x}"
    return f"a {type(value).__name__}"
