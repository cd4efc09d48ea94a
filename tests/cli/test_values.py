"""The parsers of option values accept the forms that the help text documents."""

import pytest

from jaxpg.cli import values


@pytest.mark.parametrize(
    ("args", "expected"),
    [("3", 3), ("3-3", [3]), ("10-12", [10, 11, 12]), ("3 4 5", [3, 4, 5]), ("1,5-6", [1, 5, 6])],
)
def test_seeds_are_a_count_a_range_or_a_list(args, expected):
    assert values.parse_seeds(args.split()) == expected


@pytest.mark.parametrize(
    ("args", "expected"), [("", [()]), ("64 64", [(64, 64)]), ("32, 64,64", [(32,), (64, 64)])]
)
def test_hidden_sizes_with_commas_are_a_sweep(args, expected):
    assert values.parse_hidden_sizes(args.split()) == expected
