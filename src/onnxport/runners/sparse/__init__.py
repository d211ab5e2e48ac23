"""Our own executor for sparse networks, on the CPU."""

from onnxport.runners.sparse.executor import Executor, Hook, libspconv_runner, sparse_runner

__all__ = ["Executor", "Hook", "libspconv_runner", "sparse_runner"]
