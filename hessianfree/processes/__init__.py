"""Training in several MPI processes, each with its own rows. mpi4py is imported at first use."""

from hessianfree.processes.launch import taking_part

__all__ = ["taking_part"]
