"""Environments by name (`make`, `names`), and an adapter for gymnax's (`from_gymnax`)."""

from jaxpg.envs.gymnax_adapter import from_gymnax
from jaxpg.envs.registry import make, names

__all__ = ["from_gymnax", "make", "names"]
