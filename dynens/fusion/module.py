"""Base classes for fitted torch modules that can be saved without pickle."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any, Self, dataclass_transform

import torch
from torch import Tensor, nn

from dynens.neighbors.index import NeighborIndex


@dataclass_transform(eq_default=False)
class Fitted(nn.Module):
    """A module whose state is declared as dataclass fields, from which it is serialized.

    A field holds a tensor (which becomes a buffer), a parameter, another `Fitted`, an `nn.ModuleList` of
    them, a `Method`, or a JSON value.
    """

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)
        field_names = {field.name for field in fields(cls)}  # type: ignore[arg-type]
        # A default that stayed on the class would shadow the buffer or submodule of that name.
        for name in vars(cls).keys() & field_names:
            delattr(cls, name)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        nn.Module.__init__(module)  # the generated __init__ does not call it
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self.__dict__.pop(name, None)
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def copy_to(self, device: torch.device) -> Self:
        """Copy the module to `device`. Unlike `deepcopy`, this allocates nothing on the current device."""
        memo = {id(buffer): buffer.to(device) for buffer in self.buffers()}
        for parameter in self.parameters():
            memo[id(parameter)] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        return deepcopy(self, memo)


class CachingModule(Fitted):
    """A module that caches values derived from its buffers. The cache is never saved or pickled."""

    def get_cached[T](self, name: str, build: Callable[[], T]) -> T:
        """Return the value derived from the buffer `name`. It is rebuilt if that buffer was replaced."""
        cache = vars(self).setdefault("_cache", {})
        buffer = getattr(self, name)
        if name not in cache or cache[name][0] is not buffer:
            cache[name] = buffer, build()
        return cache[name][1]

    def clear_cache(self) -> None:
        vars(self).pop("_cache", None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.clear_cache()  # a module that moves to the CPU must release its GPU memory
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.clear_cache()  # the buffers are about to change in place
        super()._load_from_state_dict(*args, **kwargs)


class IndexedModule(CachingModule):
    """A module that stores reference points, and builds a k-NN index over them on first use."""

    def get_index(self, name: str) -> NeighborIndex:
        """Return the index over the buffer `name`."""
        return self.get_cached(name, lambda: NeighborIndex(getattr(self, name)))

    def set_index(self, name: str, index: NeighborIndex) -> None:
        """Use `index`, which another module built over equal points, for the buffer `name`."""
        vars(self).setdefault("_cache", {})[name] = getattr(self, name), index
