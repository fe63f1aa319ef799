"""The host memory limit of this process."""

import os
from contextlib import suppress
from pathlib import Path

PROC_CGROUP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
READ_COPY_COUNT = 3  # copies of a file's data that are in memory at once while it is read


class GPUMemoryError(MemoryError):
    """A GPU out-of-memory error, whose message names the parameters that reduce memory use."""


def get_memory_limit() -> float:
    """Return the minimum in bytes of physical memory, `ulimit -v` and the cgroup limits (Docker, Slurm)."""
    if os.name != "posix":
        return float("inf")
    import resource

    physical_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    limits = [physical_memory, *_read_cgroup_limits(), address_space_limit]
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits() -> list[int]:
    """Read the memory limits of this process's cgroup and of its ancestors, in cgroup v1 and v2."""
    if not PROC_CGROUP_PATH.exists():
        return []
    limits = []
    for line in PROC_CGROUP_PATH.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        is_v2 = not controllers
        if not is_v2 and "memory" not in controllers.split(","):
            continue
        file_name = "memory.max" if is_v2 else "memory.limit_in_bytes"
        cgroup = Path(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            # Without a limit, the file is missing or contains "max".
            with suppress(OSError, ValueError):
                limits.append(int((CGROUP_ROOT / controllers / directory / file_name).read_text()))
    return limits


def check_fits_in_memory(n_bytes: float, name: str) -> None:
    """Raise ValueError if the file `name`, which expands to `n_bytes`, is too large to read into memory."""
    limit = get_memory_limit()
    if n_bytes > limit / READ_COPY_COUNT:
        raise ValueError(
            f"{name} expands to over {n_bytes / 1e9:.1f} GB, too large to read within this process's memory "
            f"limit of {limit / 1e9:.1f} GB. Subsample its rows, or raise the limit."
        )
