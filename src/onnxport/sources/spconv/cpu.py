"""Making spconv give right answers on a CPU, for as long as we run it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from spconv.core import ConvAlgo
from spconv.pytorch.conv import SparseConvolution

Convolve = Callable[[Any, Any], Any]
_FORWARD = SparseConvolution.forward


def convolve(conv: Any, x: Any) -> Any:
    """The convolution alone. On a CPU, spconv refuses a fused activation, and adds a bias only in training mode."""
    with patch.multiple(conv, training=True, algo=ConvAlgo.Native, act_type=type(conv.act_type).None_):
        return _FORWARD(conv, x)


@contextmanager
def on_cpu(run_convolution: Convolve = convolve) -> Iterator[None]:
    """On one thread, since spconv's scatter-add shares its row pointers between threads and loses sums."""

    def forward(conv: Any, input: Any, add_input: Any = None) -> Any:
        result = run_convolution(conv, input)
        features = result.features if add_input is None else result.features + add_input.features
        match conv.act_type.name:
            case "ReLU":
                features = torch.relu(features)
            case "Sigmoid":
                features = torch.sigmoid(features)
            case "LeakyReLU":
                features = torch.nn.functional.leaky_relu(features, conv.act_alpha)
        return result.replace_feature(features)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), warnings.catch_warnings(), patch.object(SparseConvolution, "forward", forward):
            warnings.simplefilter("ignore")  # spconv indexes in a way that torch has deprecated.
            yield
    finally:
        torch.set_num_threads(threads)
