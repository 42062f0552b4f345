"""The library and its peers, each as a curvature product and a solve of fixed length.

All have their activations cached before the clock starts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import hessianfree as hf
from hessianfree.backend import Precision
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.precision import available
from profiling.curvature.workloads import DAMPING, ITERATIONS, Problem


class Contestant(NamedTuple):
    """The undamped product with the problem's vector, and a solve that returns when it is done."""

    product: np.ndarray
    solve: Callable[[], object]


def arithmetic(precision: str) -> tuple[Any, Precision]:
    """The net's type and the products' precision, for one of those or for "float64"."""
    if precision == "float64":
        return np.float64, Precision.FULL
    return np.float32, Precision(precision)


def library(problem: Any, precision: str, use_gpu: bool) -> Contestant:
    """The solver that training uses, with its start, its snapshots and its looks at progress."""
    dtype, level = arithmetic(precision)
    net = problem.cached_net(hf, use_gpu, dtype)
    objective = net._learner.objective()
    backend, size = objective.backend, net.W.size
    if available(level, backend) != level:
        raise SystemExit(f"this device has no {precision}")
    curvature = objective.curvature(level)
    vector, product = backend.to_device(problem.vector.astype(dtype)), backend.vector(size)
    curvature.apply(vector, product)
    solver, start = ConjugateGradient(backend, size), backend.vector(size)
    if dtype == np.float64:  # so that the residual stays above the floor where CG stops
        backend.combine(1e100, vector, 0, vector, vector)
    system = LinearSystem(curvature, vector, DAMPING, free=None)

    def solve() -> None:
        last = solver.solve(system, start, ITERATIONS, tolerance=0)[-1]
        assert last.iteration == ITERATIONS - 1, "CG stopped early, which would flatter it"

    return Contestant(backend.download(product), solve)


def jax_peer(problem: Problem, precision: str, use_gpu: bool, unroll: int = 1) -> Contestant | None:
    """JAX, with the whole loop under ``jit``, and any scan unrolled `unroll` times."""
    if unroll > 1 and not problem.steps:
        return None
    import jax
    import jax.numpy as jnp

    def outputs(parts: list[Any], x: Any) -> Any:
        if problem.steps:
            w_in, b_in, w_out, b_out, w_loop, b_first = parts

            def step(previous: Any, drive: Any) -> Any:
                hidden = jnp.tanh(drive + previous @ w_loop)
                return hidden, hidden

            drives = (x @ w_in + b_in).at[0].add(b_first)
            return (
                jax.lax.scan(step, jnp.zeros_like(drives[0]), drives, unroll=unroll)[1] @ w_out
                + b_out
            )
        for matrix, bias in zip(parts[:-2:2], parts[1:-2:2], strict=True):
            x = jnp.tanh(x @ matrix + bias)
        return x @ parts[-2] + parts[-1]

    return jax_solver(problem, outputs, _time_major(problem), precision, use_gpu)


def jax_solver(
    problem: Any, net: Callable[[list[Any], Any], Any], x: np.ndarray, precision: str, use_gpu: bool
) -> Contestant:
    """CG in JAX for ``net(parts, x)``, where the parts of the weights have ``problem.shapes``."""
    import jax
    import jax.numpy as jnp

    device = jax.devices("gpu" if use_gpu else "cpu")[0]
    jax.config.update("jax_enable_x64", precision == "float64")
    dtype = np.float64 if precision == "float64" else np.float32
    storage = jnp.bfloat16 if precision == "bf16" else dtype
    arrays = (problem.weights, x, problem.vector)
    weights, inputs, vector = jax.device_put([array.astype(dtype) for array in arrays], device)

    def outputs(flat: Any, x: Any) -> Any:
        pieces = zip(jnp.split(flat, problem.ends[:-1]), problem.shapes, strict=True)
        parts = [piece.reshape(shape).astype(storage) for piece, shape in pieces]
        return net(parts, x.astype(storage))

    def multiply(jvp: Any, v: Any) -> Any:
        (pulled_back,) = jax.linear_transpose(jvp, v)(jvp(v))
        return pulled_back / problem.batch

    def conjugate_gradient(jvp: Any, rhs: Any) -> Any:
        def iterate(_: int, state: Any) -> Any:
            solution, residual, direction, squared = state
            product = multiply(jvp, direction) + DAMPING * direction
            step = squared / (direction @ product)
            residual -= step * product
            next_squared = residual @ residual
            turned = residual + next_squared / squared * direction
            return solution + step * direction, residual, turned, next_squared

        return jax.lax.fori_loop(0, ITERATIONS, iterate, (0 * rhs, rhs, rhs, rhs @ rhs))[0]

    with jax.default_matmul_precision(
        "tensorfloat32" if precision in ("tf32", "bf16") else "highest"
    ):
        # What is not timed need not be tuned, which is most of the compiling.
        untuned = partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
        linearize = untuned(lambda w, x: jax.linearize(lambda w: outputs(w, x), w)[1])
        jvp = linearize(weights, inputs)
        product = np.asarray(untuned(multiply)(jvp, vector))
        compiled = jax.jit(conjugate_gradient).lower(jvp, vector).compile()
    return Contestant(product, lambda: compiled(jvp, vector).block_until_ready())


def torch_peer(problem: Problem, precision: str, use_gpu: bool) -> Contestant | None:
    """PyTorch, by double backward through a retained graph. It is not run in bfloat16."""
    import torch

    if precision == "bf16":
        return None
    device = "cuda" if use_gpu else "cpu"
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    dtype = torch.float64 if precision == "float64" else torch.float32

    def split(flat: Any) -> list[Any]:
        pieces = zip(flat.tensor_split(problem.ends[:-1]), problem.shapes, strict=True)
        return [piece.view(shape) for piece, shape in pieces]

    weights, x, rhs = (
        torch.tensor(array, dtype=dtype, device=device)
        for array in (problem.weights, _time_major(problem), problem.vector)
    )
    parts = [part.clone().requires_grad_() for part in split(weights)]
    if problem.steps:
        w_in, b_in, w_out, b_out, w_loop, b_first = parts
        first, *later = (x @ w_in + b_in).unbind()
        hidden = [(first + b_first).tanh()]
        for drive in later:
            hidden.append(torch.addmm(drive, hidden[-1], w_loop).tanh())
        output = torch.stack(hidden) @ w_out + b_out
    else:
        for matrix, bias in zip(parts[:-2:2], parts[1:-2:2], strict=True):
            x = torch.addmm(bias, x, matrix).tanh()
        output = torch.addmm(parts[-1], x, parts[-2])
    cotangent = torch.zeros_like(output, requires_grad=True)
    pulled_back = torch.autograd.grad(output, parts, cotangent, create_graph=True)

    def multiply(v: Any) -> Any:
        tangent = torch.autograd.grad(pulled_back, cotangent, split(v), retain_graph=True)
        pieces = torch.autograd.grad(output, parts, tangent, retain_graph=True)
        return torch.cat([piece.flatten() for piece in pieces]) / problem.batch

    def solve() -> float:
        solution, residual, direction, squared = 0 * rhs, rhs.clone(), rhs, rhs @ rhs
        for _ in range(ITERATIONS):
            product = multiply(direction).add_(direction, alpha=DAMPING)
            step = squared / (direction @ product)
            solution.addcmul_(step, direction)
            residual.addcmul_(step, product, value=-1)
            squared, last_squared = residual @ residual, squared
            direction = torch.addcmul(residual, squared / last_squared, direction)
        return solution[0].item()

    return Contestant(multiply(rhs).cpu().numpy(), solve)


def _time_major(problem: Problem) -> np.ndarray:
    """The inputs in the order that suits the peers best."""
    return np.ascontiguousarray(problem.inputs.swapaxes(0, 1) if problem.steps else problem.inputs)
