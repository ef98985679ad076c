"""Secure aggregation, through Flower's real SecAgg+ messages."""

import logging

import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.common import bytes_to_ndarray

from fedapp.engines.local import LocalGrid
from fedapp.errors import FedappError
from fedapp.federation import flower_internals as flower
from fedapp.federation.client import SiteClient
from fedapp.federation.sites import Sites
from tests.helpers import patients, run, weights_of

ROUND = {"label": "outcome", "cycles": 1, "hidden": 16}


def stage_of(message):
    return message.content.config_records.get(flower.SECAGG, {}).get(flower.SecAggKey.STAGE)


@pytest.mark.parametrize("weighting", ["rows", "equal"])
def test_a_secure_round_equals_the_plain_one_for_sites_of_any_size(site_files, weighting):
    for path, rows in zip(site_files, (50, 50_000, 300), strict=True):
        patients(rows, rows).to_csv(path, index=False)
    plain, secure = (
        run(data=site_files, weighting=weighting, secure_aggregation=on, **ROUND)
        for on in (False, True)
    )
    np.testing.assert_allclose(secure.layers.weights, plain.layers.weights, atol=1e-5, rtol=0)


def test_twelve_sampled_sites_with_momentum_stay_close():
    options = {"data": "wdbc", "clients": 12, "fraction": 0.75, "cycles": 2, "hidden": 4}
    options["activation"] = "tanh"  # over several cycles, ReLU's kink can magnify rounding
    plain, secure = (run(secure_aggregation=on, **options) for on in (False, True))
    np.testing.assert_allclose(secure.layers.weights, plain.layers.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("value", [20.0, -1000.0, 2000.0])
def test_nothing_is_clipped_unnoticed(site_files, monkeypatch, value):
    monkeypatch.setattr(
        SiteClient, "visit", lambda _, __, weights, *___: (np.full_like(weights, value), 1)
    )
    options = {"data": site_files, "secure_aggregation": True, "strategy": "fedavg", **ROUND}
    if value < 1024:
        np.testing.assert_allclose(run(**options).layers.weights, value, atol=1e-4, rtol=0)
    else:
        with pytest.raises(FedappError, match="would clip"):
            run(**options)


def test_what_the_server_gets_is_uncorrelated_with_a_sites_weights(site_files, monkeypatch):
    trained, received = [], []

    def fit(*arguments, call=SiteClient.fit):
        trained.append((reply := call(*arguments))[0][0].copy())
        return reply

    def read_visit(self, node, reply, weights, call=Sites.read_visit):
        assert not any(reply.parameters.tensors)
        received.append(bytes_to_ndarray(weights[1]))
        return call(self, node, reply, weights)

    monkeypatch.setattr(SiteClient, "fit", fit)
    monkeypatch.setattr(Sites, "read_visit", read_visit)
    run(data=site_files, secure_aggregation=True, **ROUND | {"hidden": 512})

    assert len(received) == 3
    for weights, masked in zip(trained, received, strict=True):
        assert abs(np.corrcoef(weights, masked)[0, 1]) < 5 / len(weights) ** 0.5
        assert masked.mean() / 2**48 == pytest.approx(0.5, abs=0.02)


def test_a_secure_run_leaves_flowers_logger_as_it_was(caplog):
    caplog.set_level("INFO", "flwr")
    run(data="wdbc", secure_aggregation=True, cycles=1, hidden=4)
    assert logging.getLogger("flwr").level == logging.INFO


def test_a_model_too_large_to_mask_is_refused_before_training():
    with pytest.raises(FedappError, match="at most 30,000,000 weights"):
        run(data="wdbc", secure_aggregation=True, hidden="6000,6000")


def test_masks_depend_on_the_whole_seed():
    seed, swapped = bytes(range(32)), bytes(range(32))[4:] + bytes(range(4))  # equal when folded
    assert (flower._masks(seed, 2**48, [(9,)])[0] != flower._masks(swapped, 2**48, [(9,)])[0]).all()


@pytest.fixture
def drop_out(monkeypatch):
    """From a stage on, the second site fails at so many messages."""

    def arrange(stage, failures):
        def pull_messages(self, ids, call=LocalGrid.pull_messages):
            nonlocal stage, failures
            for message_id in ids:
                message = self.inbox[message_id]
                if message_id == "2" and failures and stage in (None, stage_of(message)):
                    stage, failures = None, failures - 1
                    yield Message(Error(0, "down"), reply_to=message)
                else:
                    yield from call(self, [message_id])

        monkeypatch.setattr(LocalGrid, "pull_messages", pull_messages)

    return arrange


@pytest.mark.parametrize("stage", flower.SecAggStage.all())
def test_a_round_survives_a_site_that_drops_out(stage, drop_out, monkeypatch):
    options = {"data": "wdbc", "clients": 5, "cycles": 1, "hidden": 4}
    whole = run(**options)
    with monkeypatch.context() as patch:
        fit = Sites.fit
        patch.setattr(
            Sites, "fit", lambda *given: {k: v for k, v in fit(*given).items() if k != "2"}
        )
        without = run(**options)

    drop_out(stage, 1)
    np.testing.assert_allclose(
        run(secure_aggregation=True, **options).layers.weights, whole.layers.weights, atol=1e-5
    )
    monkeypatch.undo()
    drop_out(stage, 99)
    finished = run(secure_aggregation=True, quorum=4, **options)
    is_in_the_sum = stage == flower.SecAggStage.UNMASK
    np.testing.assert_allclose(
        finished.layers.weights, (whole if is_in_the_sum else without).layers.weights, atol=1e-5
    )
    assert finished.missed == ({} if is_in_the_sum else {"2": [1]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"strategy": name}, "needs each site's update")
            for name in ("sequential", "fedmedian", "scaffold", "flwr.server.strategy:Krum")
        ),
        ({"clients": 2}, "needs 3 sites"),
        ({"clients": 8, "fraction": 0.25}, "needs 3 sites"),
    ],
)
def test_what_would_void_it_is_refused(options, message):
    with pytest.raises(FedappError, match=message):
        run(data="wdbc", secure_aggregation=True, **options)


@pytest.mark.slow
def test_both_protections_work_on_ray(cli):
    common = ("simulate", "wdbc", "--cycles", 2, "--secure-aggregation", "--dp-epsilon", 20)
    assert "epsilon 20" in cli(*common, "--engine", "ray", "--workers", 2, "--out", "a")
    assert weights_of("a")
