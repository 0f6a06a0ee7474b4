import numpy as np
import pytest

from simref.core.result import Result


def test_copy_with_sets_a_field_that_a_decoded_result_left_at_its_default():
    decoded, reference = Result.from_header({"verdict": "clean"}), np.zeros((2, 2), np.uint8)

    assert decoded.copy_with(reference=reference).reference is reference
    assert decoded.reference is None


def test_copy_with_rejects_an_unknown_field():
    with pytest.raises(TypeError, match="no field named verdikt"):
        Result(verdict="clean").copy_with(verdikt="error")
