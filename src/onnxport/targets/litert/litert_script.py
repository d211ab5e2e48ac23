"""Runs as a worker that tries a file. LiteRT checks most of what a kernel needs only when it loads or runs one."""

import runpy
from pathlib import Path

import numpy as np

Network = runpy.run_path(str(Path(__file__).with_name("litert_network.py")))["Network"]


def run_once(path: str) -> None:
    for xnnpack in (False, True):
        network = Network(Path(path), [], [], xnnpack)
        try:
            network.run({name: np.ones(port["shape"], port["dtype"]) for name, port in network.inputs.items()})
        except RuntimeError as error:
            if not any(words in str(error) for words in ("index out of bounds", "Division by 0")):
                raise  # Other values may not have these two faults.
