"""Profiling whole demos."""

from hessianfree.cuda.driver.profiler import profiled
from hessianfree.demos.classifiers import mnist
from hessianfree.demos.sequences import integrator
from hessianfree.optimizers import HessianFree


def profile(func: str, max_epochs: int = 1, use_GPU: bool = False, cprofile: bool = True) -> None:
    """Profile a demo.

    Parameters
    ----------
    func : {"mnist", "integrator"}
    max_epochs : int
    use_GPU : bool
    cprofile : bool
        Whether to print cProfile's table, or else to bracket the work for a CUDA profiler.
    """
    if func not in ("mnist", "integrator"):
        raise ValueError(f'func must be "mnist" or "integrator", not {func!r}')
    model_args = {"use_gpu": use_GPU}
    run_args = {"max_epochs": max_epochs, "optimizer": HessianFree(CG_iter=10)}
    with profiled(func, cprofile):
        if func == "mnist":
            mnist(model_args, run_args)
        else:
            integrator(model_args, run_args, n_inputs=500, sig_len=100, plots=False)
