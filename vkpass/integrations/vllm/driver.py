"""Loading vLLM's compiled libraries on a machine that has no CUDA driver.

They register their op schemas when they load, and call the driver only when a kernel runs. So an
empty library with the driver's name is enough, if symbols are bound at their first use.
"""

import ctypes
import os
import platform
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_DRIVER = "libcuda.so.1"
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


@contextmanager
def driver_optional() -> Iterator[None]:
    """Inside the block, a library that links to the CUDA driver can be imported."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(_empty_library(_DRIVER))
            file.flush()
            ctypes.CDLL(file.name)
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags & ~os.RTLD_NOW | os.RTLD_LAZY)
    try:
        yield
    finally:
        sys.setdlopenflags(flags)


def _empty_library(soname: str) -> bytes:
    """A 64-bit ELF shared object that has a name and no symbols."""
    strings, no_symbol = b"\0" + soname.encode() + b"\0", bytes(24)
    dynamic_at, dynamic_size = 64 + 3 * 56, 6 * 16
    symbols_at = dynamic_at + dynamic_size
    strings_at = symbols_at + len(no_symbol)
    size = strings_at + len(strings)

    def segment(kind: int, at: int, length: int, alignment: int) -> bytes:
        return struct.pack("<IIQQQQQQ", kind, 6, at, at, at, length, length, alignment)  # 6: rw-

    machine = _ELF_MACHINES[platform.machine()]
    header = struct.pack(
        "<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0
    )
    load = segment(1, 0, size, 1 << 16)
    dynamic = segment(2, dynamic_at, dynamic_size, 8)
    stack = segment(0x6474E551, 0, 0, 16)  # without it, the loader asks for an executable stack
    # DT_SONAME, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL
    tags = (14, 1), (5, strings_at), (6, symbols_at), (10, len(strings)), (11, 24), (0, 0)
    table = b"".join(struct.pack("<qQ", *tag) for tag in tags)
    return header + load + dynamic + stack + table + no_symbol + strings
