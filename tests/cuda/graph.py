"""An emulated CUDA graph: a list of CPU operations that are replayed on the captured tensors."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.cuda.allocator import find_tensors


class EmulatedGraph:
    """A graph whose capture modifies no tensor and whose replay runs no Python code, as on CUDA."""

    def __init__(self):
        self.nodes = []
        self.backups = []

    def record_operation(self, operation, args, kwargs):
        """Run and record `operation`, and back up the tensors that it modifies."""
        if operation.is_view or torch.Tag.inplace_view in operation.tags or operation.namespace != "aten":
            return operation(*args, **kwargs)
        for index, argument in enumerate(operation._schema.arguments):
            if argument.is_write:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                self.backups += [(tensor.data, tensor.clone()) for tensor in find_tensors(value)]
        result = operation(*args, **kwargs)
        outputs = [] if operation._schema.is_mutable else find_tensors(result)
        # Store aliases, because a later operation may change a tensor's shape in place.
        self.nodes.append(
            tree_map_only(torch.Tensor, lambda tensor: tensor.data, (operation, args, kwargs, outputs))
        )
        return result

    def end_capture(self):
        """Restore the tensors that were modified during the capture."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for tensor, backup in reversed(self.backups):
                tensor.copy_(backup)
        self.backups = []

    def replay(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, args, kwargs, outputs in self.nodes:
                results = find_tensors(operation(*args, **kwargs))
                for output, result in zip(outputs, results):
                    output.copy_(result)
