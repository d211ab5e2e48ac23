"""The main of a bundle's Python program on a board. It answers the requests of serving.py, which describes them."""

from __future__ import annotations

import os
import struct
import sys
import time
from typing import Any

import numpy as np

RUN_NETWORK, TRACE, TIME, END, ANSWER = 0, 1, 2, -1, -2
HEADER = struct.Struct("<4s10I")


class Server:
    def __init__(self) -> None:
        self.replies = os.fdopen(3, "wb")
        self.number = 0
        self.is_tracing = False
        self.started = 0.0
        self.times: list[float] = []
        """In milliseconds: preparation, network and total. Then the number of calls of each network."""

    def read(self, size: int) -> bytearray:
        data = bytearray(sys.stdin.buffer.read(size))
        if len(data) < size:
            raise SystemExit(1)
        return data

    def read_tensor(self) -> Any:
        code, size, rank, *shape = HEADER.unpack(self.read(HEADER.size))
        data, code = self.read(size), code.rstrip(b"\0").decode()
        return (np.array(data.decode().split("\0")) if code == "U" else np.frombuffer(data, code)).reshape(shape[:rank])

    def write_record(self, what: int, tensors: list[Any]) -> None:
        for array in map(np.asarray, [np.array([self.number, what, len(tensors)], np.int32), *tensors]):
            is_text = array.dtype.kind in "UO"
            data = "\0".join(array.ravel()).encode() if is_text else array.tobytes()
            code = b"U" if is_text else array.dtype.str[1:].encode()
            self.replies.write(HEADER.pack(code, len(data), array.ndim, *array.shape, *[0] * (8 - array.ndim)))
            self.replies.write(data)
        self.replies.flush()

    def watch(self, index: int, network: Any) -> None:
        run = network.run

        def run_watched(feeds: dict[str, Any]) -> Any:
            if self.is_tracing:
                self.write_record(index, list(feeds.values()))
            start = time.perf_counter()
            if not any(self.times[3:]):
                self.times[0] = 1000 * (start - self.started)
            outputs = run(feeds)
            self.times[1] += 1000 * (time.perf_counter() - start)
            self.times[3 + index] += 1
            if self.is_tracing:
                self.write_record(index, outputs)
            return outputs

        network.run = run_watched

    def run_whole(self, model: Any, inputs: list[Any]) -> Any:
        self.times = [0.0] * (3 + len(model.networks))
        self.started = time.perf_counter()
        results = model.run(*inputs)
        self.times[2] = 1000 * (time.perf_counter() - self.started)
        return results

    def serve(self, folder: str) -> None:
        from model import Model

        self.write_record(END, [])  # It has started.
        model = Model(folder)
        plain = [network.run for network in model.networks]
        for index, network in enumerate(model.networks):
            self.watch(index, network)
        while True:
            self.write_record(END, [])
            self.number, kind, argument, count = self.read_tensor().tolist()
            inputs = [self.read_tensor() for _ in range(count)]
            self.read(1)
            self.is_tracing = kind == TRACE
            if kind == RUN_NETWORK:
                names, *values = inputs
                self.write_record(ANSWER, plain[argument]({str(name): values[at] for at, name in enumerate(names)}))
            elif kind == TRACE:
                self.write_record(ANSWER, self.run_whole(model, inputs))
            else:
                table = []
                for _ in range(argument):
                    self.run_whole(model, inputs)
                    table.append(self.times)
                self.write_record(ANSWER, [table])


if __name__ == "__main__":
    Server().serve(sys.argv[1])
