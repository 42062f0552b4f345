"""Starting Python under Open MPI, on this machine alone and with one BLAS thread a process."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Traffic takes shared memory and loopback only, and nothing that a container may forbid.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm_rsh_agent": "false",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
#: Options for processes that may outnumber the free cores.
CROWDED = "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"


def mpiexec(
    count: int, *arguments: object, options: Sequence[str] = CROWDED, seconds: int = 240
) -> subprocess.CompletedProcess[str]:
    """Run ``python ARGUMENTS`` in so many processes. If they hang, end them and raise."""
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    command = ["mpiexec", *options, "-n", str(count), sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        env=os.environ | _SETTINGS | {"PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            printed = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # which it passes on, unlike a kill
            printed = process.communicate()
            raise TimeoutError(f"{command} ran for {seconds} s:\n{''.join(printed)}") from None
    return subprocess.CompletedProcess(command, process.returncode, *printed)
