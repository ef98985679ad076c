"""A coordinator that follows the protocol, and only looks at what it is sent.

Each attack first works on the kind of reply that holds its secret, and then fails on the bytes
that a site sends by default.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError
from fedapp.federation import sums
from fedapp.federation.protocol import Introduction
from fedapp.learning.tasks import ranking
from fedapp.settings import Holdout
from fedapp.tables.encoding import Encoder
from fedapp.tables.splits import Split, own_split
from fedapp.tables.summary import summarise
from tests.guarded import Guarded
from tests.helpers import patients, table_of

pytestmark = pytest.mark.slow
ONE_CYCLE = {"cycles": 1, "weight_decay": 0}


def changes_from(sites, name, finished):
    """What the site's first update says of each layer, read as weights times a whole number."""
    call, reply = next((c, r) for site, c, r in sites.wire.seen if site == name and r.arrays)
    (sent,), rows = reply.arrays, finished.summaries[name].training_rows
    weights = sent if sent.dtype.kind == "f" else sums.mean_update(sent, rows)
    return finished.blend.learners[0].architecture.named(weights.astype(float) - call.weights)


def both_ways(paths):
    """Each site's own weights, as they once left by default, and today's default."""
    for terms, strategy in (({"allow_single_updates": True}, "fedmedian"), ({}, "fedavgm")):
        sites = Guarded(paths, **terms)
        yield sites, sites.train(strategy=strategy, **ONE_CYCLE)


def test_a_unit_that_fires_for_one_row_gives_that_row(site_files):
    patients(13, 5).to_csv(site_files[0], index=False)
    recovered = []
    for sites, finished in both_ways(site_files):
        changes, table = changes_from(sites, "graz", finished), sites.client().data.table
        moved = changes["linears.0.bias"] != 0
        guesses = changes["linears.0.weight"][moved] / changes["linears.0.bias"][moved, None]
        rows = Encoder(finished.schema).encode(table, np.arange(table.rows))[:]
        recovered.append((np.abs(rows[:, None] - guesses).max(axis=2) < 0.01).any(axis=1).sum())
    assert recovered[0] >= 2
    assert recovered[1] == 0


def test_one_hot_weights_give_the_label_of_a_withheld_categorys_row(site_files):
    graz, linz = (pd.read_csv(path) for path in site_files[:2])
    linz.loc[:29, "ward"] = "Annex"
    linz.to_csv(site_files[1], index=False)
    row = own_split(table_of(graz), np.arange(len(graz)), Holdout()).training[0]
    likeness = []
    for label in ("ill", "well"):
        graz.loc[row, ["ward", "outcome"]] = "Annex", label
        graz.to_csv(site_files[0], index=False)
        for sites, finished in both_ways(site_files):
            assert "Annex" not in finished.summaries["graz"].categories["ward"]
            encoder, learner = Encoder(finished.schema), finished.blend.learners[0]
            annex = len(encoder.slope) + 2 + finished.schema.categories[1].values.index("Annex")
            change = changes_from(sites, "graz", finished)["linears.0.weight"][:, annex]
            start = next(call.weights for _, call, reply in sites.wire.seen if reply.arrays)
            to_ill, to_well = learner.architecture.named(start)["linears.1.weight"]
            likeness.append(np.corrcoef(change, to_ill - to_well)[0, 1])
    own_ill, masked_ill, own_well, masked_well = likeness
    assert own_ill > 0.5 > -0.5 > own_well
    assert max(abs(masked_ill), abs(masked_well)) < 0.4


def test_fine_histograms_give_each_test_rows_label(site_files):
    sites = Guarded(site_files)
    finished = sites.train(cycles=20)
    works = [client._work for client in sites.wire.clients.values()]
    outputs = np.hstack([finished.blend.outputs(finished.weights, w.test.inputs) for w in works])
    labels = np.concatenate([work.test.targets[:, 0] for work in works])
    bins = ranking.bins_of(outputs[1] - outputs[0])
    rows, members = np.bincount(bins), np.bincount(bins, labels)
    singled_out = rows[bins] == 1
    assert singled_out.mean() > 0.7
    assert (members[bins] == labels)[singled_out].all()

    scores = finished.scores()["federated"]
    group = scores.groups["of-bins"][0][bins + ranking.BINS * (outputs[1] > outputs[0])]
    assert (np.bincount(group, labels) == scores.sums["members"][0]).all()
    assert np.bincount(group).min() >= 5
    # Nor does the confusion matrix cut a group in two.
    assert not set(group[outputs[1] > outputs[0]]) & set(group[outputs[1] <= outputs[0]])


def test_few_predictions_of_a_class_get_no_column(site_files):
    task = Guarded(site_files).train(cycles=1).blend.task
    outputs = torch.tensor(np.stack([np.zeros(50), np.linspace(-5, 0.15, 50)]))
    groups, targets = task.groups(task.profile(outputs), 5), np.zeros((50, 1), int)
    told = []
    for row in (48, 47):  # the first is one of two that are predicted positive
        targets[:] = np.arange(50)[:, None] == row
        told.append(pack(task.sums(outputs, targets, groups)))
    assert told[0] == told[1]


def summary_sent(sites, **options):
    sites.train(cycles=1, **options)
    return unpack(sites.wire.seen[0][2].record, Introduction).summary


def test_two_splits_give_the_row_between_them(site_files):
    frame = patients(100)
    frame.to_csv(site_files[0], index=False)
    table = table_of(frame)
    splits = [own_split(table, np.arange(100), Holdout(test_size=size)) for size in (0.2, 0.21)]
    (row,) = set(splits[1].test) - set(splits[0].test)

    def difference(min_count):
        first, second = (summarise(table, split, min_count).numbers for split in splits)
        totals = first.mean * first.count - second.mean * second.count
        return totals[table.number_names.index("cost")]

    assert difference(1) == pytest.approx(frame.cost[row])
    assert difference(5) != pytest.approx(frame.cost[row], rel=0.05)
    sites = Guarded(site_files)
    for options in ({"test_size": 0.21}, {"split_seed": 1}, {"validation_size": 0.11}):
        with pytest.raises(FedappError, match=r"holds out its rows by --test-size 0\.2"):
            sites.train(**options)
        assert not sites.wire.seen
    others = {"seed": 7, "validation_size": 0, "classes": "ill,well", "columns": "age"}
    first, second = summary_sent(sites), summary_sent(sites, **others)
    assert pack([first.numbers, first.categories]) == pack([second.numbers, second.categories])


def test_a_remainder_gives_the_count_of_a_rare_value(site_files):
    frame = patients(100).assign(hiv="neg")
    row = own_split(table_of(frame), np.arange(100), Holdout()).training[0]
    sent = []
    for status in ("pos", "neg"):
        frame.loc[row, "hiv"] = status
        frame.to_csv(site_files[0], index=False)
        sent.append(pack(summary_sent(Guarded(site_files))))
    frame.loc[row, "hiv"] = "pos"
    exact = summarise(table := table_of(frame), own_split(table, np.arange(100), Holdout()), 1)
    assert exact.rows - exact.categories["hiv"]["neg"] == 1
    assert sent[0] == sent[1]


@given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([5, 6, 9, 10, 25, 74, 79]))
def test_a_few_odd_rows_leave_no_trace_at_any_min_count(seed, few, min_count):
    rng, nothing = np.random.default_rng(seed), np.arange(0)
    usual = pd.DataFrame({"flag": 0.0, "word": "a", "gap": 1.5, "outcome": "x"}, range(80))
    usual["size"] = np.sort(np.round(rng.normal(50, 10, 80)))
    odd = usual.copy()
    odd.loc[80 - few :, ["flag", "word", "gap", "outcome"]] = rng.normal(), "b", np.nan, "y"
    odd.loc[80 - few :, "size"] += 1000
    split = Split(np.arange(80), nothing, nothing)
    assert len({pack(summarise(table_of(f), split, min_count)) for f in (usual, odd)}) == 1


def test_classes_cannot_leave_a_site_with_one_row_to_train_on(site_files):
    frame = patients(100).assign(outcome="other")
    row = own_split(table_of(frame), np.arange(100), Holdout()).training[0]
    frame.loc[row, "outcome"] = "ill"
    frame.to_csv(site_files[0], index=False)
    options = {"classes": "ill,well", "strategy": "fedmedian", **ONE_CYCLE}
    lax = Guarded(site_files, allow_single_updates=True, min_count=1)
    changes = changes_from(lax, "graz", finished := lax.train(min_count=1, **options))
    unit = np.abs(changes["linears.0.bias"]).argmax()
    secret = Encoder(finished.schema).encode(lax.client().data.table, np.array([row]))[:][0]
    guess = changes["linears.0.weight"][unit] / changes["linears.0.bias"][unit]
    np.testing.assert_allclose(guess, secret, atol=1e-3)

    sites = Guarded(site_files)
    with pytest.raises(FedappError, match="fewer than min-count rows of the run's classes"):
        sites.train(**options | {"strategy": "fedavgm"})
    assert not any(reply.arrays for name, _, reply in sites.wire.seen if name == "graz")


def test_a_sites_row_counts_do_not_tell_of_one_row_with_an_unnamed_class(site_files):
    frame = pd.read_csv(site_files[0])
    split = own_split(table_of(frame), np.arange(len(frame)), Holdout())
    frame.loc[[split.training[0], split.test[0]], "outcome"] = "rare"
    frame.to_csv(site_files[0], index=False)
    sites = Guarded(site_files)
    finished = sites.train(cycles=1)
    assert sum(finished.summaries["graz"].classes.values()) % 5 == 0
    assert not finished.summaries["graz"].unnamed_rows
    assert finished.examination.verdicts["graz"].federated.rows == len(split.test)
    assert sites.wire.clients[1]._work.weight == len(split.training)
