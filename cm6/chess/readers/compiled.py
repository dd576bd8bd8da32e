"""Compiles a function with numba, once for each version of the code and each kind of CPU."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from cm6.errors import needing_extra

with needing_extra("chess"):
    import llvmlite.binding
    import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# numba compiles a function anew for each type of integer and for each constant. This gives them all one type.
integer = cast(Callable[[Any], int], np.int64)

_CONFIG: Any = numba.config
_HERE = Path(__file__).parent
# numba would miss a change in another file, whose functions and constants it has built in.
_SOURCES = "../context.py", "../packed.py", "bitboards.py", "lines.py", "rules.py", "signs.py"
_VERSION = hashlib.sha256(b"".join((_HERE / name).read_bytes() for name in _SOURCES)).hexdigest()[:12]
_CACHE = Path(_CONFIG.CACHE_DIR or _HERE / "__pycache__", f"{_VERSION}-{llvmlite.binding.get_host_cpu_name()}")


def compiled(function: Function, **options: Any) -> Function:
    """An index is checked only with `boundscheck=True`. Where the package is read-only, numba uses ~/.cache."""
    users_own, _CONFIG.CACHE_DIR = _CONFIG.CACHE_DIR, str(_CACHE)
    try:
        return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))
    except RuntimeError:  # It can write nowhere.
        return cast(Function, numba.njit(error_model="numpy", **options)(function))
    finally:
        _CONFIG.CACHE_DIR = users_own


def inlined(function: Function) -> Function:
    """For a small one that makes no array. Counting the references to those that it reads would take longer than it."""
    return compiled(function, forceinline=True, _nrt=False)
