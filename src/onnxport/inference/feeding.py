"""A live stream through a bundle with state: pieces of any length in, and the outputs of each step out."""

from onnxport.core.running import Run
from onnxport.core.streams import around_a_step
from onnxport.processing import Tensors, run_calls
from onnxport.program import ForEach, Interface
from onnxport.program.statements import execute, feed_statements


class Feeder:
    """Keeps the state between pieces. `run` is one step of the model, with the ports of `step`."""

    def __init__(self, run: Run, step: Interface, loop: ForEach) -> None:
        program = around_a_step(step, loop)
        self._run = run
        self._outputs = [port.key for port in program.interface.outputs]
        self._fresh, self._piece = feed_statements(program)
        self.reset()

    def reset(self) -> None:
        self._state = run_calls(self._fresh, {})

    def feed(self, values: Tensors) -> Tensors:
        known = execute(self._piece, self._state | values, lambda network, feeds: self._run(feeds))
        self._state = {key: known[key] for key in self._state}
        return {key: known[key] for key in self._outputs}
