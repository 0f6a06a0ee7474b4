import json
import re
import subprocess
import sys
from pathlib import Path

import fake_inspector
import imagecodecs
import numpy as np
import pytest
from daemon_process import Daemon, find_free_address
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from simref.core.errors import FrameError
from simref.core.frame import CareAreas
from simref.core.result import Result
from simref.transport import wire

MAX_FRAME_BYTES = 256 * 2**20
VALID_HEADER = {"v": 1, "source": "sem", "run": "r", "seq": 3, "shape": [2, 4], "dtype": "uint8"}

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=200)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just("file"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["inspect", "ignore", "x"]), inner),
    max_leaves=6,
)


def make_message(pixels=bytes(8), **overrides):
    return [b"", json.dumps(VALID_HEADER | overrides).encode(), pixels]


def decode_message(parts):
    return wire.read_frame(wire.read_header(parts, MAX_FRAME_BYTES), parts[2])


def make_nested_context(depth):
    return json.loads('{"a":' * depth + "0" + "}" * depth)


@pytest.mark.parametrize(
    ("parts", "cause", "seq"),
    [
        (make_message()[:2], "2 part", 3),
        ([*make_message(), b""], "4 part", 3),
        ([b"", b'{"v": 1,', b""], "not valid JSON", None),
        ([b"", b'{"source": "\xff"}', b""], "UTF-8", None),
        ([b"", b'{"x":' + b"[" * 60_000, b""], "not valid JSON", None),
        ([b"", b"[]", b""], "Expected `object`", None),
        (make_message(frame_id="x" * 65_536), "over the limit of 65,536", None),
        (make_message(v=2), "v 2", 3),
        (make_message(source=None), "needs `source`", 3),
        (make_message(seq=-1), "$.seq", None),
        (make_message(seq=2**63), "$.seq", None),
        (make_message(end=4), "either `seq`", 3),
        (make_message(seq=None, end=4), "send an empty part", None),
        (make_message(dtype="float32"), "'float32'", 3),
        (make_message(shape=None), "need `shape`", 3),
        (make_message(shape=[-2, -4]), "[-2, -4]", 3),
        (make_message(shape=[2**40, 2**40]), "over the limit", 3),
        (make_message(bytes(7)), "7 bytes, but shape [2, 4] of uint8 needs 8", 3),
        (make_message(bits=12), "bits is 12", 3),
        (make_message(pixel_size_nm=0), "$.pixel_size_nm", 3),
        (make_message(pixel_size_nm=float("nan")), "not valid JSON", 3),
        (make_message(context=make_nested_context(33)), "nested", 3),
        (make_message(care={"inspct": []}), "inspct", 3),
        (make_message(care={"ignore": [[0, 0, 0, 5]]}), "$.care.ignore", 3),
        (make_message(image_area=[0, 1, 4, 2]), "not inside", 3),
        (make_message(encoding="file"), "image", 3),
    ],
)
def test_invalid_message_reports_its_cause_and_keeps_valid_identity_fields(parts, cause, seq):
    with pytest.raises(FrameError, match=re.escape(cause)):
        decode_message(parts)
    assert wire.recover_identity(parts).seq == seq


def test_read_frame_does_not_copy_a_large_raw_frame():
    pixels = np.zeros((8192, 8192), np.uint16)
    assert np.shares_memory(decode_message(wire.encode_frame_message(pixels, source="s", run=0, seq=0)).pixels, pixels)


def test_read_header_ignores_unknown_fields_and_nulls():
    assert decode_message(
        make_message(later={"x": 1}, recipe=None, encoding=None, context=make_nested_context(32))
    ).pixels.shape == (2, 4)


@pytest.mark.parametrize("encode", [np.asarray, imagecodecs.png_encode])
def test_header_fields_apply_to_raw_and_encoded_frames(encode):
    pixels = np.arange(48 * 40, dtype=np.uint16).reshape(48, 40)
    fields = {"bits": 12, "pixel_size_nm": 2.5, "image_area": (0, 0, 40, 32), "care": CareAreas(ignore=((1, 2, 3, 4),))}
    frame = decode_message(wire.encode_frame_message(encode(pixels), source="s", run=0, seq=0, **fields))

    assert np.array_equal(frame.pixels, pixels)
    assert {name: getattr(frame, name) for name in fields} == fields


@deterministic
@given(arrays(st.sampled_from(["u1", "<u2", ">u2"]), array_shapes(min_dims=2, max_dims=3, max_side=5)))
def test_pixels_round_trip_for_any_byte_order_stride_and_alignment(pixels):
    topic, header, payload = wire.encode_frame_message(pixels[::-1], source="s", run=0, seq=0)
    received = decode_message([topic, header, memoryview(b"x" + bytes(payload))[1:]]).pixels
    assert np.array_equal(received, pixels[::-1]) and received.flags.aligned


def assert_decoded_or_rejected(parts):
    """Whether or not the message is valid, its echoed identity must form a result that a client can decode."""
    try:
        decode_message(parts)
        identity = wire.read_header(parts, MAX_FRAME_BYTES)
    except FrameError:
        identity = wire.recover_identity(parts)
    echoed = {name: getattr(identity, name) for name in wire.FrameIdentity.__struct_fields__}
    result = Result(verdict="error", **echoed)
    assert wire.read_result([b"error", wire._encode_header(result.to_header()), b""]) == result


@deterministic
@given(st.dictionaries(st.sampled_from(wire.FrameHeader.__struct_fields__), json_values, max_size=2))
def test_arbitrary_header_values_raise_only_frame_error(overrides):
    assert_decoded_or_rejected(make_message(**overrides))


@deterministic
@given(st.sampled_from([1, 2]), st.integers(0, 120), st.integers(0, 40), st.binary(max_size=4))
def test_corrupted_bytes_raise_only_frame_error(part_index, start, length, replacement):
    parts = make_message(bytes(imagecodecs.png_encode(np.eye(40, dtype=np.uint8))), encoding="file")
    parts[part_index] = parts[part_index][:start] + replacement + parts[part_index][start + length :]
    assert_decoded_or_rejected(parts)


@pytest.mark.parametrize("example_index", [0, 1], ids=["pyzmq", "client"])
def test_documented_examples_run(tmp_path, example_index):
    script = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/wire.md").read_text(), re.S)[
        example_index
    ]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(fake_inspector.make_frame(fake_inspector.CLEAN)))
    (tmp_path / "b.png").write_bytes(imagecodecs.png_encode(fake_inspector.make_frame(fake_inspector.DEFECTIVE)))
    recipes = [fake_inspector.make_recipe(tmp_path / "m1")]
    with Daemon(tmp_path, fake_inspector.COMMAND, recipes=recipes, frames=find_free_address()) as daemon:
        script = script.replace("tcp://127.0.0.1:5555", daemon.frames_address)
        script = script.replace("tcp://127.0.0.1:5556", daemon.results)
        output = subprocess.check_output([sys.executable, "-c", script, "a.png", "b.png"], cwd=tmp_path, timeout=120)
    assert output.decode().splitlines() == ["a.png clean 0.5 0", "b.png defective 2.0 24"]


def test_end_wafer_message_has_the_frame_count_and_takes_no_seq():
    header = wire.read_header(wire.encode_end_wafer_message("sem", "r", 7, {"Wafer ID": 3}), MAX_FRAME_BYTES)
    assert (header.seq, header.end, header.end_wafer, header.context) == (None, None, 7, {"Wafer ID": 3})


@pytest.mark.parametrize(
    ("pixels", "fields", "cause"),
    [
        (b"", {"seq": None, "context": {"lot": "A"}}, "no `wafer`"),
        (b"x", {"seq": None, "context": {"wafer": "1"}}, "end-of-wafer message has 1 bytes"),
        (bytes(8), {"context": {"wafer": "1"}}, "either `seq`"),
    ],
)
def test_read_header_rejects_invalid_end_wafer_message(pixels, fields, cause):
    with pytest.raises(FrameError, match=cause):
        wire.read_header(make_message(pixels, end_wafer=4, **fields), MAX_FRAME_BYTES)


def test_read_frame_raises_the_read_error_of_the_sender():
    with pytest.raises(FrameError, match=r"^a\.tif is truncated$"):
        decode_message(wire.encode_unreadable_frame("a.tif is truncated", source="sem", run="r", seq=0))
