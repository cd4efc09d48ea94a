"""A probe or a hash that only one record has is a difference, unless an old format lacked it."""

import numpy as np
import pytest

from jaxpg.storage.differences import list_differences
from jaxpg.storage.record import Record


def make_record(probe_keys, hash_keys):
    """Return a record of one cell. If `hash_keys` is None it has no hashes, as in format 1."""
    group = {"cells": [0], "settings": {}}
    if hash_keys is not None:
        group["hashes"] = dict.fromkeys(hash_keys, "0")
    meta = {"settings": {}, "grid": {}, "machines": [{"versions": {}}]}
    arrays = {f"0/probe/{key}": np.ones((1, 1, 1)) for key in probe_keys}
    return Record(meta | {"compilation_groups": [group]}, arrays)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("probe_keys", "hash_keys", "expected"),
    [
        (["momentum", "schedule"], ["discount"], []),
        (["momentum"], ["discount"], ["the schedule changed"]),
        (["momentum", "schedule"], [], ["the discount changed"]),
        (["momentum"], None, []),
        (["schedule"], None, ["the momentum changed"]),
    ],
)
def test_missing_key_is_reported_unless_format_1_lacked_it(
    probe_keys, hash_keys, expected, is_swapped
):
    old, new = (
        make_record(probe_keys, hash_keys),
        make_record(["momentum", "schedule"], ["discount"]),
    )
    assert list_differences(*((new, old) if is_swapped else (old, new))) == expected
