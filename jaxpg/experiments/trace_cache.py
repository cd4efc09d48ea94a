"""Invalidation of JAX's caches, so that a trace reads the current values of all variables."""

import gc
import itertools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src import config as jax_config

# `jit` and `scan` trace a function once, and miss later changes to the globals that it reads.
# A user context is part of their cache keys, so no two versions share a trace.
_trace_cache_version = jax.make_user_context(0)
_version_counter = itertools.count(1)


@contextmanager
def invalidate_traces() -> Iterator[None]:
    """Within this context and thread, JAX reuses no trace that was made outside of it."""
    _evict_stale_conversions()
    with _trace_cache_version(next(_version_counter)), embed_constants():
        yield


def embed_constants() -> AbstractContextManager:
    """Return a context in which lowering copies every constant into the program.

    JAX 0.12 passes large ones at each call instead, so an edit in place would change the program.
    """
    return jax_config.embedded_constants_max_bytes(2**62)


def _evict_stale_conversions() -> None:
    """Make JAX convert a NumPy array again if the array was edited in place.

    JAX caches the float32 copy of a float64 array by the array's identity, for as long as any
    jaxpr holds the copy. `jax.clear_caches` does not reach that cache.
    """
    for conversion_cache in _find_conversion_caches():
        for reference in gc.get_referents(conversion_cache):
            array = reference() if isinstance(reference, weakref.ref) else None
            if type(array) is np.ndarray and _is_stale(array, conversion_cache(array)):
                reference.__callback__(reference)  # Evicts the entry, as the array's deletion does.


def _is_stale(array: np.ndarray, converted: np.ndarray) -> bool:
    """Return whether `converted` is a copy of `array` that no longer has its values."""
    if np.may_share_memory(array, converted):
        return False
    with np.errstate(all="ignore"):
        return array.astype(converted.dtype).tobytes() != converted.tobytes()


@cache
def _find_conversion_caches() -> list[Any]:
    """Return the caches that hold a weak reference to a NumPy array that JAX has converted."""
    array = np.zeros(2)
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.add(x, array))(array)  # Keeps the entry alive.
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # The search omits frozen objects.
    referrers = gc.get_referrers(*weakref.getweakrefs(array))
    if is_frozen:
        gc.freeze()
    del jaxpr
    return [x for x in referrers if type(x).__name__ == "WeakKeyWeakValueCache"]
