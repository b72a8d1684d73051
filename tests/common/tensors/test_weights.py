import contextlib
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from fedflock_common.errors import PeerError
from fedflock_common.tensors.weights import check_update, decode, encode

MODEL = {"weight": np.array([[1, 2, 3], [4, 5, 6]], np.float32), "count": np.array(7, np.int64)}


def by_hand(name, dtype, shape, offsets, body=b""):
    header = json.dumps({name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode()
    return struct.pack("<Q", len(header)) + header + body


def test_a_model_keeps_its_values_shapes_and_types():
    weights = decode(encode(MODEL))
    check_update(weights, MODEL)
    assert weights["weight"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert (weights["count"].shape, weights["count"].dtype, weights["count"]) == ((), np.int64, 7)


def test_the_format_s_own_library_reads_what_we_write_and_the_reverse(tmp_path):
    kinds = ["bool", "uint8", "int16", "float16", "float32", "int64", "float64"]
    model = {f"é {kind}": np.arange(3).astype(kind) for kind in kinds}
    model |= {"empty": np.zeros((0, 2), np.float32), **MODEL}
    (path := tmp_path / "model").write_bytes(encode(model, {"task": "a"}))
    assert safetensors.safe_open(path, "np").metadata() == {"task": "a"}
    theirs = safetensors.numpy.save(model, {"task": "a"})
    for read in (safetensors.numpy.load_file(path), decode(theirs), decode(encode(model))):
        assert read.keys() == model.keys()
        for name, tensor in model.items():
            np.testing.assert_array_equal(read[name], tensor, strict=True)
            assert read[name].flags.aligned


def test_a_transposed_tensor_keeps_its_values():
    assert decode(encode({"t": MODEL["weight"].T}))["t"].tolist() == [[1, 4], [2, 5], [3, 6]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"weight": np.float32([[1, 2, 3], [4, np.nan, 6]])}, "'weight' holds NaN or infinity"),
        ({"weight": np.float32([[1, 2, 3], [4, 5, -np.inf]])}, "'weight' holds NaN or infinity"),
        ({"weight": np.ones((3, 2), np.float32)}, "'weight' has shape (3, 2), not (2, 3)"),
        ({"weight": np.ones(1, np.float32)}, "'weight' has shape (1,), not (2, 3)"),
        ({"count": np.ones(1, np.int64)}, "'count' has shape (1,), not ()"),
        ({"weight": np.ones((2, 3))}, "'weight' has type float64, not float32"),
        ({"count": np.array(7, np.float32)}, "'count' has type float32, not int64"),
        ({"extra\n": np.ones(1)}, "'extra\\n' is not part of the model"),
        ({"count": None}, "'count' is missing"),
    ],
)
def test_a_bad_update_is_refused_with_the_reason(change, reason):
    update = {name: tensor for name, tensor in (MODEL | change).items() if tensor is not None}
    with pytest.raises(PeerError) as caught:
        check_update(decode(encode(update)), MODEL)
    assert str(caught.value) == f"tensor {reason}"


@pytest.mark.parametrize(
    "blob",
    [
        pytest.param(b"", id="empty"),
        pytest.param(encode(MODEL)[:-1], id="cut short"),
        pytest.param(encode(MODEL) + b"x", id="trailing bytes"),
        pytest.param(struct.pack("<Q", 2**62) + b"{}", id="huge header"),
        pytest.param(by_hand("t", "F32", [2**40], [0, 2**42]), id="huge tensor"),
        pytest.param(by_hand("t", "F32", [0, 2**63], [0, 0]), id="huge empty tensor"),
        pytest.param(by_hand("t", "U8", [1] * 70, [0, 1], b"x"), id="70 dimensions"),
        pytest.param(by_hand("t", "U8", [-1], [0, 1], b"x"), id="a side left to be guessed"),
        pytest.param(by_hand("t", "U8", "1", "01", b"x"), id="texts for numbers"),
        pytest.param(by_hand("t", "BF16", [1], [0, 2], b"xx"), id="a type that numpy lacks"),
        pytest.param(by_hand("\x1b[2J", "F32", [0], [4, 8]), id="a name that clears the screen"),
    ],
)
def test_unreadable_bytes_are_the_peers_fault(blob):
    with pytest.raises(PeerError, match="not a readable set of tensors") as caught:
        decode(blob)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("name", "before", "after", "refused"),
    [
        ("weight", 0, 999, False),
        ("weight", 1, -2001, True),
        ("weight", 5000, 6000, False),
        ("norm.running_var", 1, 10**6, False),
        ("norm.running_var", 1, 10**7, True),
    ],
)
def test_an_update_that_has_blown_up_is_refused(name, before, after, refused):
    base, update = ({name: np.array([0, value], np.float32)} for value in (before, after))
    with pytest.raises(PeerError, match="blown up") if refused else contextlib.nullcontext():
        check_update(update, base)
