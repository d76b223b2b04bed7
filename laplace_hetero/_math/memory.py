"""Chunk sizes, and checks that an allocation fits in memory before it is made."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

# The most tensor elements in one chunk of a chunked computation.
_CHUNK_ELEMENTS = 2**21
# Up to this many bytes are assumed to be free, which spares small calls a query of the system.
_ALWAYS_FITS = 2**26
_CONTAINER = Path("/sys/fs/cgroup")


def rows_per_chunk(elements_per_row: int) -> int:
    """Return how many rows of this size to hold at once; at least one."""
    return max(1, _CHUNK_ELEMENTS // max(1, elements_per_row))


def available(device: torch.device) -> int:
    """Return the bytes free on ``device``, within a container's or address-space limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached

    free = [psutil.virtual_memory().available]
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            limit = process.rlimit(kind)[0]
            if limit != psutil.RLIM_INFINITY:
                free.append(limit - taken)
        for path in _CONTAINER / "memory.max", _CONTAINER / "memory/memory.limit_in_bytes":
            if not path.exists():
                continue
            text = path.read_text().strip()
            if text.isdigit():
                free.append(int(text) - used.rss)
    return max(0, min(free))


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    """Replace the advice in any ``MemoryError`` that ``require`` raises within the block.

    This is for callers whose users have other arguments than the original advice names.
    """
    try:
        yield
    except MemoryError as error:
        cause, found, _ = str(error).partition(" are free. ")
        message = cause + found + remedy if found else cause
        raise MemoryError(message) from None


def require(size: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise ``MemoryError``, before anything is allocated, unless ``size`` bytes are free."""
    if size <= _ALWAYS_FITS:
        return
    free = available(device)
    if size > free:
        raise MemoryError(
            f"{what} would need {size / 1e9:,.2f} GB, but {free / 1e9:,.2f} GB are free. {remedy}"
        )
