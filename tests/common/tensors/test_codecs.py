"""The codecs from end to end: the server's edition, the device's coder, and back."""

import random
import zlib

import numpy as np
import pytest

from fedflock_client.codec_state import Coder
from fedflock_common.errors import PeerError
from fedflock_common.tensors.codecs import read_update, round_to_steps
from fedflock_common.tensors.weights import check_update, encode
from fedflock_common.wire.v1.codec_pb2 import Packed, PackedTensor
from fedflock_server.jobs import model_version as editions
from fedflock_server.jobs.model_version import Archive, Edition, Held


def noise(seed, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=(100, 100))).astype(np.float32)


def model(matrix):
    variance = np.array([1e-6, 3.0], np.float32)
    return {"weight": matrix, "running_var": variance, "count": np.array(7, np.int64)}


def publish(matrix, archive):
    return Edition(model(matrix), {}, b"", {}, archive)


def download(edition, coder, codec):
    parcel = edition.parcel(codec, Held(edition=coder.edition))
    return coder.receive(parcel.data, codec, parcel.edition, parcel.reference), len(parcel.data)


def round_trip(coder, change, codec="topk", delivered=True):
    """What the server makes of `change`."""
    edition = publish(noise(0), Archive())
    weights, _ = download(edition, coder, codec)
    blob = coder.send(weights | {"weight": weights["weight"] + change}, codec)
    if delivered:
        coder.delivered()
    update = read_update(blob, codec, edition.weights)
    check_update(update, edition.weights)
    return update["weight"] - edition.weights["weight"], len(blob)


def test_rounding_by_hand():
    steps = round_to_steps(np.array([[100.0, -0.6, 0.4, -127.0]], np.float32), "8bit")
    assert (steps.step, steps.codes.tolist()) == (1, [[100, -1, 0, -127]])
    assert round_to_steps(np.array([[128.0]], np.float32), "8bit").step == 2


@pytest.mark.parametrize(
    ("codec", "error", "most"), [("16bit", 2e-4, 20_500), ("8bit", 0.04, 9500)]
)
def test_a_download_is_close_and_small_tensors_are_exact(codec, error, most):
    weights, size = download(publish(noise(0), Archive()), Coder(), codec)
    assert np.abs(weights["weight"] - noise(0)).max() < error
    np.testing.assert_equal(weights | {"weight": 0}, model(0))
    assert size < most


def test_downloads_against_what_is_held_are_small_and_never_drift():
    archive, coder, matrix, sizes = Archive(), Coder(), noise(0), []
    for round in range(60):
        matrix = matrix * np.float32(1.05 if round < 40 else 0.8) + noise(round, 0.002)
        edition, codec = publish(matrix, archive), "16bit" if round % 7 == 6 else "8bit"
        weights, _ = download(edition, coder, codec)
        np.testing.assert_equal(weights, download(edition, Coder(), codec)[0])
    for round in range(2):
        sizes.append(download(publish(noise(0) + noise(round, 0.005), archive), coder, "8bit")[1])
    assert sizes[1] < sizes[0] / 4


def test_a_forgotten_edition_or_a_restart_only_costs_a_whole_download(monkeypatch):
    monkeypatch.setattr(editions, "ARCHIVE_BYTES", 0)
    archive, coder = Archive(), Coder()
    download(publish(noise(0), archive), coder, "8bit")
    for seed in (1, 2):
        download(publish(noise(seed), archive), Coder(), "8bit")
    assert len(archive.models) == 2
    for where in (archive, Archive()):
        weights, _ = download(publish(noise(3), where), coder, "8bit")
        assert np.abs(weights["weight"] - noise(3)).max() < 0.04


def test_a_device_that_lacks_the_reference_says_so():
    archive, coder = Archive(), Coder()
    download(publish(noise(0), archive), coder, "8bit")
    parcel = publish(noise(1), archive).parcel("8bit", Held(edition=coder.edition))
    with pytest.raises(PeerError, match="no longer holds"):
        Coder().receive(parcel.data, "8bit", parcel.edition, parcel.reference)


@pytest.mark.parametrize(("codec", "error"), [("16bit", 3e-6), ("8bit", 4e-4)])
def test_an_upload_carries_the_change_and_not_the_downloads_rounding(codec, error):
    assert np.abs(round_trip(Coder(), noise(1, 0.01), codec)[0] - noise(1, 0.01)).max() < error


def test_top_k_sends_a_twentieth_and_in_the_end_everything():
    coder, change = Coder(), noise(1, 0.01)
    total, size = round_trip(coder, change)
    assert np.count_nonzero(total) == 500
    assert np.abs(change[total != 0]).min() >= np.abs(change[total == 0]).max() - 1e-6
    assert size < 40_000 / 20
    for _ in range(22):
        total += round_trip(coder, 0)[0]
    assert np.abs(total - change).max() < 3e-4


def test_a_lost_update_keeps_the_earlier_leftovers():
    lossy, steady = Coder(), Coder()
    for coder in (lossy, steady):
        round_trip(coder, noise(1, 0.01))
    round_trip(lossy, noise(2), delivered=False)
    np.testing.assert_equal(round_trip(lossy, 0)[0], round_trip(steady, 0)[0])


def test_training_that_diverged_is_not_sent():
    with pytest.raises(PeerError, match="NaN or infinity"):
        round_trip(Coder(), np.float32("nan"))


@pytest.mark.parametrize(
    ("shape", "step", "size", "message"),
    [
        ([100, 100], float("nan"), 10_000, "NaN or infinity"),
        ([100, 100], 1, 10**8, "do not fill its shape"),
        ([10**5, 10**5], 1, 1, "larger than the model"),
        ([100], 1, 100, "does not fit the model"),
        ([0], 1, 0, "impossible shape"),
    ],
)
def test_a_bad_upload_is_refused(shape, step, size, message):
    base = model(noise(0))
    tensor = PackedTensor(
        name="weight", shape=shape, step=step, codes=zlib.compress(bytes(size), 1)
    )
    exact = encode({name: base[name] for name in ("running_var", "count")})
    blob = Packed(tensors=[tensor], exact=exact).SerializeToString()
    with pytest.raises(PeerError, match=message):
        check_update(read_update(blob, "8bit", base), base)


def test_a_damaged_upload_gives_only_clean_errors():
    edition, coder, rng, refused = publish(noise(0), Archive()), Coder(), random.Random(0), 0
    blob = coder.send(download(edition, coder, "topk")[0], "topk")
    for _ in range(3000):
        damaged = bytearray(blob)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            check_update(read_update(bytes(damaged), "topk", edition.weights), edition.weights)
        except PeerError:
            refused += 1
    assert refused > 2000
