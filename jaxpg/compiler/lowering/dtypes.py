"""The dtypes that kernels support, and their spelling in LLVM."""

import struct
from typing import Any

import numpy as np

from jaxpg.compiler.errors import UnsupportedError

BOOL = np.dtype(bool)
BYTE = np.dtype(np.uint8)
FLOAT = np.dtype(np.float32)
INT = np.dtype(np.int32)
UINT = np.dtype(np.uint32)
KEY = np.dtype(np.uint64)  # both words of a Threefry key, in their order in memory


def get_dtype(aval: Any) -> np.dtype:
    """Return the dtype in which a kernel holds the elements of `aval`, or raise if it has none."""
    dtype = aval.dtype
    if str(dtype) == "key<fry>":
        return KEY
    is_small_integer = isinstance(dtype, np.dtype) and dtype.kind in "biu" and dtype.itemsize <= 4
    if not (is_small_integer or dtype == FLOAT):
        raise UnsupportedError(f"the type {dtype}")
    return dtype


def get_scalar_type(dtype: np.dtype) -> str:
    """Return the LLVM type of one element in a register."""
    return "i1" if dtype == BOOL else get_storage_type(dtype)


def get_storage_type(dtype: np.dtype) -> str:
    """Return the LLVM type of one element in memory, where a bool takes a byte."""
    return "float" if dtype == FLOAT else f"i{8 * dtype.itemsize}"


def format_literal(scalar: Any) -> str:
    """Return a NumPy `scalar` as an LLVM literal."""
    if scalar.dtype == FLOAT:
        return "0x" + struct.pack(">d", float(scalar)).hex()
    return str(int(scalar.astype(f"i{scalar.itemsize}")))
