"""``torch.nn.RNN`` with the bias that `nn.Recurrent` has for its first step."""

from typing import Any

import torch
from torch import Tensor


class StartedRNN(torch.nn.RNN):
    """Without an initial state, ``start_l0`` stands in for its product with ``weight_hh_l0``.

    It has one layer and ``batch_first``. A second direction has ``start_l0_reverse``.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.suffixes = ["_l0", "_l0_reverse"][: 1 + self.bidirectional]
        for suffix in self.suffixes:
            start = torch.nn.Parameter(torch.zeros_like(self.get_parameter("bias_ih_l0")))
            self.register_parameter(f"start{suffix}", start)

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        if hx is not None:
            return super().forward(input, hx)
        if not isinstance(input, Tensor):
            raise TypeError("an RNN with a bias for its first step takes no packed sequences")
        if input.dim() == 2:
            output, last = self.forward(input[None])
            return output[0], last[:, 0]
        # The biases become the weights of further inputs, which mark each direction's first step.
        ways, weights = len(self.suffixes), []
        marks = input.new_zeros(*input.shape[:2], ways)
        for way, (matrix, *others) in enumerate(self.all_weights):
            marks[:, -way, way] = 1
            start = getattr(self, f"start{self.suffixes[way]}")[:, None]
            weights += [
                torch.cat([matrix, torch.nn.functional.pad(start, (way, ways - 1 - way))], 1)
            ]
            weights += others
        run = torch.rnn_tanh if self.nonlinearity == "tanh" else torch.rnn_relu
        zeros = input.new_zeros(ways, len(input), self.hidden_size)
        options = True, 1, 0.0, self.training, self.bidirectional, True
        return run(torch.cat([input, marks], -1), zeros, weights, *options)
