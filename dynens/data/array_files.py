"""Reader for precomputed learner outputs in NumPy and safetensors files."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from dynens.data.formats import resolve_file_path
from dynens.utils.memory import check_fits_in_memory
from dynens.utils.text import format_names

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors")
_MAX_LISTED_ARRAYS = 5


def read_outputs(
    path: str | Path, learner_names: Sequence[str] | None = None
) -> tuple[np.ndarray, list[str] | None]:
    """Read learner outputs from a file with one stacked array, or with one array per learner.

    Args:
        path: a .npy, .npz or .safetensors file. Nothing is unpickled.
        learner_names: the arrays to read, in order, from a file with one array per learner.

    Returns:
        The (n, M, C) or (n, M) outputs, and the learner names if the file has one array per learner.
    """
    path = resolve_file_path(path)
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise ValueError(f"Expected outputs in a {', '.join(ARRAY_SUFFIXES)} file, got {path.name!r}.")
    arrays = _load_arrays(path)

    is_stacked = len(arrays) == 1
    names = list(arrays) if is_stacked else list(learner_names or arrays)
    missing_names = [name for name in names if name not in arrays]
    if missing_names:
        raise ValueError(
            f"{path.name!r} has no outputs for {format_names(missing_names)}. "
            f"It has {format_names(list(arrays))}."
        )
    selected_arrays = [arrays[name] for name in names]
    valid_ndims = (2, 3) if is_stacked else (1, 2)
    has_one_shape = len({array.shape for array in selected_arrays}) == 1
    is_numeric = all(array.dtype.kind in "biuf" for array in selected_arrays)
    if not (has_one_shape and is_numeric and selected_arrays[0].ndim in valid_ndims):
        raise ValueError(
            f"{path.name!r} contains {_describe_arrays(arrays)}. Save one numeric array of shape "
            "(rows, learners, classes) or (rows, learners), or one array per learner, "
            "all of shape (rows, classes) or all of shape (rows,)."
        )

    dtype = np.result_type(np.float16, *selected_arrays)
    has_class_axis = selected_arrays[0].ndim == max(valid_ndims)
    # Class scores need at most float32. Regression outputs keep their precision.
    if has_class_axis and dtype.itemsize > np.dtype("float32").itemsize:
        dtype = np.dtype("float32")
    if is_stacked:
        return selected_arrays[0].astype(dtype, copy=False), None
    return np.stack(selected_arrays, axis=1, dtype=dtype), names


def read_learner_array(path: Path, class_count: int) -> np.ndarray:
    """Read one learner's outputs as an (n, 1) or (n, C) array. `class_count` is 0 in regression."""
    arrays = _load_arrays(path)
    if len(arrays) == 1:
        (array,) = arrays.values()
        if array.ndim and array.shape[1:] in ((), (1,), (class_count or 1,)) and array.dtype.kind in "biufU":
            return array if array.ndim == 2 else array[:, None]
    class_shape = f" or (rows, {class_count})" if class_count else ""
    raise ValueError(
        f"{path.name!r} contains {_describe_arrays(arrays)}. "
        f"Save one array of shape (rows,){class_shape} in each learner's file."
    )


def _describe_arrays(arrays: dict[str, np.ndarray]) -> str:
    descriptions = [f"{name!r} {array.dtype} {array.shape}" for name, array in arrays.items()]
    return ", ".join(descriptions[:_MAX_LISTED_ARRAYS]) or "no array"


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_fits_in_memory(sum(member.file_size for member in archive.infolist()), repr(path.name))
    try:
        if path.suffix.lower() == ".safetensors":
            return _load_safetensors(path)
        # Copy-on-write, because torch requires writable arrays.
        loaded = np.load(path, mmap_mode="c")
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            return dict(loaded)
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, SafetensorError) as error:
        raise ValueError(
            f"{path.name!r} is corrupt or contains Python objects. Save it again as float arrays."
        ) from error


def _load_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Load the file with torch, because NumPy has no bfloat16."""
    import torch
    from safetensors.torch import load_file

    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        for name, tensor in sorted(load_file(path).items())
    }
