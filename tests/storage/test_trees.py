"""The stored form of pytrees."""

import jaxpg
from jaxpg.storage.trees import decode_structure, encode_structure, flatten_by_path


def round_trip(tree):
    return decode_structure(encode_structure(tree), flatten_by_path(tree))


def test_structure_restores_a_tree_without_its_classes():
    tree = {"a": [(1, 2), None, {}], "b": {3: 4}, "c": jaxpg.History(*range(6))}
    assert round_trip(tree) == tree | {"c": tree["c"]._asdict()}
    assert round_trip(5) == 5
