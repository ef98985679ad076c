"""The secure sum, between real sites' clients."""

from itertools import combinations

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedapp.arrays import unpack
from fedapp.errors import FedappError
from fedapp.federation import sums
from fedapp.federation.protocol import MASKING, RECORD, Masking, Share
from fedapp.privacy.masks import Masker, add_mask, xor
from tests.guarded import Guarded
from tests.helpers import patients, run, scored

ROUND = {"label": "outcome", "cycles": 3, "hidden": 16}


def request(call):
    return msgspec.msgpack.decode(call.config[RECORD]) if RECORD in call.config else {"type": ""}


def is_cycle(call, cycle):
    return request(call).get("cycle") == cycle


def unlocked(wire):
    """Each sum that the server has opened, as its request and its sites."""
    opened = {
        request(call)["nonce"] for _, call, _ in wire.seen if request(call)["type"] == "Unlock"
    }
    maskings = (
        (unpack(c.config[MASKING], Masking), c) for _, c, _ in wire.seen if MASKING in c.config
    )
    return {
        (request(call)["type"], request(call).get("cycle"), tuple(sorted(masking.keys)))
        for masking, call in maskings
        if masking.nonce in opened
    }


@pytest.fixture
def five_files(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in "abcde"]
    for seed, path in enumerate(paths):
        patients(100, seed).to_csv(path, index=False)
    return paths


@given(st.integers(2, 5), st.integers(0, 2**32))
def test_masks_cancel_in_the_whole_sum_and_in_no_other(count, seed):
    maskers = [Masker(str(site), bytes([site])) for site in range(count)]
    keys = {masker.name: masker.public_key for masker in maskers}
    plain = np.random.default_rng(seed).integers(-(2**60), 2**60, (count, 8))
    masked = plain.copy()
    locks = [m.mask([row], b"nonce", keys) for m, row in zip(maskers, masked, strict=True)][0]  # noqa: RUF015
    assert (masked.sum(axis=0) != plain.sum(axis=0)).all()
    last = maskers[-1]
    add_mask([masked[0]], xor(locks[last.name], last.seal(b"nonce", keys["0"])), -1)
    for size in range(1, count + 1):
        for sites in map(list, combinations(range(count), size)):
            assert (masked[sites].sum(axis=0) == plain[sites].sum(axis=0)).all() == (size == count)


@pytest.mark.parametrize("options", [{}, {"weighting": "equal"}, {"strategy": "fedadam"}])
@pytest.mark.slow
def test_masks_change_no_bit_for_sites_of_any_size(site_files, options):
    for path, rows in zip(site_files, (50, 20_000, 300), strict=True):
        patients(rows, rows).to_csv(path, index=False)
    plain, real = (
        run(data=site_files, **ROUND, **options),
        Guarded(site_files).train(**ROUND, **options),
    )
    masked = run(data=site_files, secure_aggregation=True, **ROUND, **options)
    assert real.weights.tobytes() == masked.weights.tobytes() == plain.weights.tobytes()
    assert (real.history, scored(real)) == (plain.history, scored(plain))


def test_every_share_of_a_default_site_is_uniform_noise(site_files):
    design = {"by": "ward", "threshold": "ppv=0.5", "importance": "auto"}
    (sites := Guarded(site_files)).train(cycles=1, blend=True, baselines=True, **design)
    shares = [
        (call, reply) for _, call, reply in sites.wire.seen if call.method != "get_properties"
    ]
    assert {request(call)["type"] for call, _ in shares} == {
        "Train",
        "Validate",
        "Mix",
        "Profile",
        "Count",
        "Scatter",
        "ProfileEach",
        "CountEach",
        "Shuffle",
    }
    for _, reply in shares:
        numbers = np.concatenate([unpack(reply.record, Share).numbers, *reply.arrays])
        assert np.abs(numbers).min() > 2**32


@pytest.mark.parametrize("value", [20.0, -1e6, 1e12, np.nan])
def test_nothing_is_clipped_unnoticed(value):
    weights = np.full(3, value, "f")
    if abs(value) < 1e12:
        assert sums.mean_update(3 * sums.encode_update(weights, 99, 3), 3 * 99)[0] == value
    else:
        with pytest.raises(FedappError, match="Lower --learning-rate"):
            sums.encode_update(weights, 99, 3)


def test_a_sum_that_loses_a_site_is_never_unlocked(five_files):
    sites = Guarded(five_files)
    finished = sites.train(lambda name, call: name == "b" and is_cycle(call, 2), quorum=4, **ROUND)
    assert finished.missed == {"b": [2]}
    assert {members for kind, cycle, members in unlocked(sites.wire) if cycle == 2} == {
        tuple("acde")
    }


@pytest.mark.slow
def test_any_site_can_unlock_a_complete_sum(five_files):
    def is_lost(name, call):
        return name in "ab" and request(call)["type"] == "Unlock"

    finished = Guarded(five_files).train(is_lost, quorum=3, **ROUND)
    assert finished.weights.tobytes() == run(data=five_files, **ROUND).weights.tobytes()


@pytest.mark.parametrize(
    "last", [("Train", 0), ("Train", 3), ("Train", 2), ("Profile", None), ("Count", None)]
)
@pytest.mark.slow
def test_a_resume_without_a_site_unlocks_no_quantity_over_other_sites(five_files, tmp_path, last):
    def stop_after_unlocking(_, call):
        if request(call)["type"] == "Unlock" and last in {s[:2] for s in unlocked(sites.wire)}:
            raise KeyboardInterrupt

    sites, options = Guarded(five_files), {"checkpoint": tmp_path / "checkpoint", **ROUND}
    if last == ("Train", 0):  # only a blend has that cycle
        options |= {"hidden": None, "blend": True}
    with pytest.raises(KeyboardInterrupt):
        sites.train(stop_after_unlocking, **options)
    before = unlocked(sites.wire)
    sites.train(
        lambda name, call: name == "b" and request(call)["type"] != "Identify",
        resume=True, quorum=4, **options,
    )  # fmt: skip
    opened = before | unlocked(sites.wire)
    assert len({quantity[:2] for quantity in opened}) == len(opened) > 3


def test_with_a_fraction_all_sites_are_in_each_sum(five_files):
    (sites := Guarded(five_files)).train(fraction=0.6, **ROUND)
    assert {members for *_, members in unlocked(sites.wire)} == {tuple("abcde")}


@pytest.mark.parametrize(
    ("count", "options"),
    [
        *((3, {"strategy": name}) for name in ("sequential", "fedmedian", "scaffold")),
        (3, {"strategy": "flwr.server.strategy:Krum"}),
        (2, {}),
        (5, {"fraction": 0.4}),
        (3, {"strategy": "sequential", "dp_epsilon": 8, "dp_public": "scores"}),
    ],
)
@pytest.mark.slow
def test_what_no_sum_hides_needs_the_sites_consent(five_files, count, options):
    options |= ROUND | {"classes": "ill,well"}
    sites = Guarded(five_files[:count])
    with pytest.raises(FedappError, match=r"can rebuild whole rows.*--allow-single-updates"):
        sites.train(**options)
    assert not sites.wire.seen
    assert len(Guarded(five_files[:count], allow_single_updates=True).train(**options).history) == 3
    with pytest.raises(FedappError, match=r"needs each site's update|needs 3 sites"):
        run(data=five_files[:count], secure_aggregation=True, **options)


@pytest.mark.slow
def test_a_private_run_needs_no_consent_unless_the_site_requires_masks(site_files):
    options = {"strategy": "sequential", "dp_epsilon": 8, "classes": "ill,well", **ROUND}
    assert len(Guarded(site_files).train(**options).history) == 3
    with pytest.raises(FedappError, match="requires --secure-aggregation"):
        Guarded(site_files, require_secure_aggregation=True).train(**options)


def test_a_quorum_of_two_does_not_unmask_the_two(site_files):
    with pytest.raises(FedappError, match=r"--allow-single-updates.*without linz"):
        Guarded(site_files).train(
            lambda n, call: n == "linz" and is_cycle(call, 2), quorum=2, **ROUND
        )


@pytest.mark.slow
def test_columns_that_a_run_leaves_out_do_not_change_its_bins(site_files):
    for seed, path in enumerate(site_files):
        noise = pd.DataFrame(np.random.default_rng(seed).random((60, 300))).add_prefix("x")
        pd.concat([patients(60, seed), noise], axis=1).to_csv(path, index=False)
    options = ROUND | {"columns": "age,cost", "cycles": 1}
    assert Guarded(site_files).train(**options).schema == run(data=site_files, **options).schema
