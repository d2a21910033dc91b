"""Memory straight from the system, and advice about it. Advice that the system does not take changes nothing."""

import ctypes
import mmap
import sys
from contextlib import suppress

_MEM_RESET, _PAGE_READWRITE = 0x80000, 0x4


def map_private(size: int) -> mmap.mmap:
    """Zeroed pages, which a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def prefer_huge(pages: mmap.mmap, start: int, size: int) -> None:
    """Only Linux gives huge pages to a program with no special right."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # Python or the kernel was built without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)


def discard(pages: mmap.mmap, start: int, size: int) -> None:
    """Give these pages back to the system. Their contents are lost."""
    if sys.platform == "win32":
        span = ctypes.byref(ctypes.c_char.from_buffer(pages, start)), ctypes.c_size_t(size)
        ctypes.windll.kernel32.VirtualAlloc(*span, _MEM_RESET, _PAGE_READWRITE)
        ctypes.windll.kernel32.VirtualUnlock(*span)  # takes pages that are not locked out of the working set
    else:
        with suppress(OSError):
            pages.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, start, size)
