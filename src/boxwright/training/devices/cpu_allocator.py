"""Configuration of glibc's allocator for CPU training."""

import ctypes
import platform

# `mallopt` parameters, from glibc's malloc.h
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def retain_freed_memory() -> None:
    """Stop glibc from returning freed memory to the operating system, for the rest of the process.

    By default it unmaps every large tensor, so each training step incurs page faults for all of its activations.
    With another C library this does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
