import pytest

from simref.core.errors import SimrefError
from simref.reporting.class_numbers import assign_class_numbers
from simref.reporting.klarf_options import KlarfOptions


def test_user_numbers_precede_the_lookup_which_precedes_the_recipe():
    numbering = assign_class_numbers(
        {"bridge": 3, "particle": 4, "scratch": 5, "Not visible": None, "Not inspected": None},
        {"not_visible": 1, "BRIDGE": 12},
        {1: "NV", 7: "Bridge", 8: "Particle"},
    )
    assert numbering.numbers == {"bridge": 12, "particle": 8, "scratch": 5, "Not visible": 1, "Not inspected": 255}
    assert (numbering.new_lookup, numbering.warnings) == ({5: "scratch", 12: "bridge", 255: "Not inspected"}, [])


def test_number_with_another_meaning_is_not_reused():
    numbering = assign_class_numbers(
        {"bridge": 1, "open": 2, "stain": 255, "Not inspected": None}, {"absent": 2}, {1: "NV", 1001: "x"}
    )
    assert numbering.numbers == {"stain": 255, "bridge": 2001, "open": 1002, "Not inspected": 1255}
    assert 'class number 1, so "bridge" is 2001' in numbering.warnings[0]


def test_class_without_a_number_has_the_same_one_in_every_file():
    alone = assign_class_numbers({"flake": None}, {}, {}).numbers
    assert assign_class_numbers({"crater": None, "flake": None}, {}, {}).numbers["flake"] == alone["flake"] > 0


def test_classes_that_share_a_number_share_its_lookup_entry():
    assert assign_class_numbers({"a": 1, "b": 2}, {"a": 9, "b": 9}, {}).new_lookup == {9: "a / b"}


def test_number_out_of_range_is_refused():
    with pytest.raises(SimrefError, match="'bridge' is 70000"):
        KlarfOptions(class_numbers={"bridge": 70_000})
