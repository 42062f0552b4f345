"""One run of ours or of a peer on a task. All have the same judge."""

import gc
import math
import time
from typing import Any

import torch

import hessianfree as hf
from profiling.optimizers.descent import DEVICE, Setting, Trainer
from profiling.optimizers.generalization.tasks import Task

_VALIDATION_SHARE = 0.1
_LOOKS, _STEPS_AT_ONCE = 20, 10
_SCORED_AT_ONCE = 2000


class Runs:
    """A task with its data, which is built once."""

    def __init__(self, task: Task, most_rows: int) -> None:
        self._task = task
        self._train, self._test = task.load(most_rows)
        self._train_tensors, self._test_tensors = (
            [torch.tensor(array, device=DEVICE) for array in part]
            for part in (self._train, self._test)
        )

    def ours(self, seconds: float, seed: int) -> dict[str, Any]:
        """With no setting but the time. The clock covers all of ``run_epochs``."""
        net, goal = self._new_net(seed), self._task.goal
        started = time.perf_counter()
        history = net.run_epochs(*self._train, max_time=seconds, print_period=None)
        spent = time.perf_counter() - started
        outputs = torch.tensor(net.predict(self._test.inputs), device=DEVICE)
        return {
            "error": goal.error(outputs, self._test_tensors[1]).item(),
            "seconds": spent,
            "stop": history.stop_reason,
            "epochs": len(history.seconds),
            "_history": vars(history),
        }

    def peer(
        self, seconds: float, seed: int, method: str, rate: float, validates: bool
    ) -> dict[str, Any]:
        """The clock covers the steps alone. If it `validates`, the last rows are not trained on."""
        x, y = self._train_tensors
        trained = round(len(x) * (1 - _VALIDATION_SHARE * validates))
        model, trainer = self._new_peer(seed, method, rate, self._task.peers.batch, trained)
        looks = trainer.train(seconds, _LOOKS, _STEPS_AT_ONCE)
        curve = [(spent, self._error(model, *self._test_tensors)) for spent in looks]
        found = {"error": curve[-1][1], "seconds": curve[-1][0], "steps": trainer.steps}
        if validates:
            found["validation"] = self._error(model, x[trained:], y[trained:])
        return found | {"_curve": curve}

    def our_epochs(self, batch: int, epochs: int) -> tuple[list[float], float]:
        """The time at the end of each, and how many whitened updates one has."""
        net = self._new_net(0)
        options = {"patience": math.inf, "target_err": 0, "print_period": None}
        history = net.run_epochs(*self._train, None, epochs, batch, **options)
        assert set(history.preconditioner) == {"whitening"}, "too few rows or batches to whiten"
        return history.seconds, net._learner.updates / epochs

    def adamw_step(self, batch: int, seconds: float) -> float:
        """The mean time of one, over so long."""
        rate, rows = self._task.peers.rates[0], len(self._train.inputs)
        _, trainer = self._new_peer(0, "AdamW", rate, batch, rows)
        (spent,) = trainer.train(seconds, 1)
        return spent / trainer.steps

    def _new_net(self, seed: int) -> hf.FFNet:
        gc.collect()  # of the last run's net, which would otherwise be freed on this one's clock
        layers, loss = self._task.net.ours(), self._task.goal.our_loss()
        return hf.FFNet(layers, loss_type=loss, use_gpu=DEVICE == "cuda", rng=seed)

    def _new_peer(
        self, seed: int, method: str, rate: float, batch: int, trained: int
    ) -> tuple[torch.nn.Module, Trainer]:
        """A model, and what trains it on so many of the first rows."""
        torch.manual_seed(seed)
        torch.backends.cudnn.benchmark = True
        goal, options = self._task.goal, self._task.peers
        model, (x, y) = self._task.net.peers().to(DEVICE), self._train_tensors

        def loss(batch: int) -> torch.Tensor:
            rows = torch.randint(trained, (batch,), device=DEVICE)
            return goal.peer_loss(model(x[rows]).float(), y[rows])

        return model, Trainer(
            list(model.parameters()),
            loss,
            Setting(method, min(batch, trained), rate, options.bf16 and DEVICE == "cuda"),
            options.weight_decay,
            decoupled=True,
            epsilon=1e-12,  # a close fit has tiny gradients
            refresh_period=options.refresh_period,
        )

    @torch.no_grad()
    def _error(self, model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
        torch.backends.cuda.matmul.allow_tf32 = False
        logits = torch.cat([model.eval()(rows) for rows in x.split(_SCORED_AT_ONCE)])
        torch.backends.cuda.matmul.allow_tf32 = True
        model.train()
        return self._task.goal.error(self._task.goal.link(logits), y).item()
