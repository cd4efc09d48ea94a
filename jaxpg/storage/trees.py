"""Conversion between pytrees and their stored form: leaves by path, and a structure as JSON."""

from typing import Any

import jax

from jaxpg.core.types import PyTree


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of `tree`, keyed by their paths, such as `.params[0]['bias']`."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten_by_path(template: PyTree, leaves: dict[str, Any]) -> PyTree:
    """Return a tree with the structure of `template`, whose leaves are `leaves[path]`."""
    return jax.tree.map_with_path(lambda path, _: leaves[jax.tree_util.keystr(path)], template)


def describe_layout(tree: PyTree) -> str:
    """Return the path, dtype and shape of each leaf of `tree`. Checkpoints store this string."""
    leaves = flatten_by_path(tree)
    return ", ".join(f"{path} {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves.items())


def encode_structure(tree: PyTree, path: str = "") -> Any:
    """Return the structure of `tree` as JSON, so that it can be rebuilt without its classes.

    Each leaf is replaced by its path, which starts with `path`. Dicts, lists and tuples keep
    their type, and any other node becomes a dict of its fields.
    """
    if tree is None:
        return None
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    is_leaf = bool(children) and not children[0][0]
    if is_leaf:
        return path
    encoded = [encode_structure(child, path + jax.tree_util.keystr(key)) for key, child in children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: encoded}
    keys = [_encode_key(key) for (key,), _ in children]
    return {"dict": [[key, child] for key, child in zip(keys, encoded, strict=True)]}


def decode_structure(structure: Any, leaves: dict[str, Any]) -> PyTree:
    """Return the tree that `encode_structure` gave `structure` for, with `leaves[path]` in it."""
    if structure is None:
        return None
    if not isinstance(structure, dict):
        return leaves[structure]
    ((node_type, children),) = structure.items()
    if node_type == "dict":
        return {key: decode_structure(child, leaves) for key, child in children}
    sequence_type = {"list": list, "tuple": tuple}[node_type]
    return sequence_type(decode_structure(child, leaves) for child in children)


def _encode_key(key: Any) -> int | str:
    """Return one element of a key path: an integer dict key as it is, and any other as a string."""
    dict_key = getattr(key, "key", None)
    return dict_key if isinstance(dict_key, int) else jax.tree_util.keystr((key,), simple=True)
