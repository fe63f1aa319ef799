"""Memory accounting for live tensors, modeled on torch's CUDA allocator."""

import weakref

import torch

GIB = 2**30


class Allocator:
    """A byte counter for registered storages, which raises `torch.OutOfMemoryError` above `capacity`."""

    def __init__(self, capacity=float("inf")):
        self.capacity = capacity
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.failure_count = 0

    def register_tensor(self, tensor):
        """Count the tensor's storage, once, until it is garbage-collected."""
        storage = tensor.untyped_storage()
        if getattr(storage, "is_registered", False):
            return
        if self.allocated_bytes + storage.nbytes() > self.capacity:
            self.failure_count += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes.")
        storage.is_registered = True
        self.allocated_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        weakref.finalize(storage, self._release_bytes, storage.nbytes())

    def _release_bytes(self, n_bytes):
        self.allocated_bytes -= n_bytes


def find_tensors(*values):
    """Return the tensors in nested lists, tuples and dicts."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += find_tensors(*value)
        elif isinstance(value, dict):
            tensors += find_tensors(*value.values())
    return tensors
