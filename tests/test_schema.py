import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedapp.tables.encoding import Encoder
from fedapp.tables.merging import merge
from fedapp.tables.splits import Split
from fedapp.tables.summary import summarise
from tests.helpers import patients, table_of


def summary_of(frame, min_count=1):
    nothing = np.arange(0)
    return summarise(table_of(frame), Split(np.arange(len(frame)), nothing, nothing), min_count)


def test_the_merged_schema_equals_that_of_the_pooled_rows():
    sites = [
        patients(rows, seed).drop(columns="admitted") for seed, rows in enumerate([200, 90, 40])
    ]
    sites[1] = sites[1].assign(weight=np.nan, ward="West")
    sites[2] = sites[2][sites[2].outcome == "ill"].assign(age=lambda table: table.age + 1e9 + 0.5)
    pooled = pd.concat(sites)

    schema = merge({str(i): summary_of(site) for i, site in enumerate(sites)}, "outcome", bins=0)

    scaler = StandardScaler().fit(pooled[["age", "cost", "weight"]])
    one_hot = OneHotEncoder(sparse_output=False).fit(pooled[["smoker", "ward"]].fillna("None"))
    np.testing.assert_allclose([n.mean for n in schema.numbers], scaler.mean_)
    np.testing.assert_allclose([n.spread for n in schema.numbers], scaler.scale_)
    expected = [
        np.nan_to_num(scaler.transform(pooled[["age", "cost", "weight"]])).clip(-8, 8),
        one_hot.transform(pooled[["smoker", "ward"]].fillna("None")),
        pooled[["weight"]].isna(),
    ]
    encoded = [Encoder(schema).encode(table_of(site), np.arange(len(site)))[:] for site in sites]
    np.testing.assert_allclose(np.vstack(encoded), np.hstack(expected), atol=1e-5)


def test_bins_are_piecewise_linear_over_the_pooled_quantiles():
    sites = [patients(2000, seed)[["cost", "outcome"]] for seed in range(3)]
    sites[0] = sites[0].assign(cost=sites[0].cost * 3)
    schema = merge({str(i): summary_of(site, 5) for i, site in enumerate(sites)}, "outcome", bins=8)
    (number,), pooled = schema.numbers, pd.concat(sites)

    reached = [(pooled.cost <= edge).mean() for edge in number.edges]
    np.testing.assert_allclose(reached, np.linspace(0, 1, 9), atol=0.015)
    inputs = Encoder(schema).encode(table_of(pooled), np.arange(len(pooled)))[:][:, 1:]
    ramps = [np.interp(pooled.cost, number.edges[i : i + 2], [0, 1]) for i in range(8)]
    centres = np.array(number.centres)
    expected = (np.transpose(ramps) - centres) / np.sqrt(4 * centres * (1 - centres))
    np.testing.assert_allclose(inputs, expected, atol=1e-4)
    np.testing.assert_allclose(inputs.mean(axis=0), 0, atol=0.02)


def test_a_mostly_zero_column_gets_its_bins_from_the_other_rows():
    frame = patients(4000)[["cost", "outcome"]]
    frame.loc[frame.index % 12 > 0, "cost"] = 0
    (number,) = merge({"a": summary_of(frame, 5)}, "outcome", bins=16).numbers
    assert number.edges[0] == 0
    assert len(number.edges) > 12


@given(
    st.lists(st.sampled_from([0.0, 0.0, 1.0, 2.5, -3.0, 7.0, np.nan]), min_size=12, max_size=300)
)
def test_groups_account_for_every_row_and_none_is_small(values):
    frame = pd.DataFrame({"x": [1.0, *values], "outcome": "a"})
    exact, guarded = summary_of(frame).numbers, summary_of(frame, 5).numbers
    assert exact.group_sizes.sum() == frame.x.count()
    assert (exact.group_sizes * exact.group_means).sum() == pytest.approx(frame.x.sum(), abs=1e-6)
    assert exact.variance[0] == pytest.approx(frame.x.var(ddof=0))
    assert not (guarded.group_sizes % 5).any()


def test_no_single_value_can_be_read_from_a_summary():
    frame = patients(300)[["cost", "outcome"]].assign(rare=0.0, sparse=np.nan)
    frame.loc[7, "rare"], frame.loc[:2, "sparse"] = 4321.0, 99.0
    numbers = summary_of(frame, 5).numbers
    assert not np.isin(numbers.group_means[0], [frame.cost.min(), frame.cost.max()]).any()
    for statistic in (numbers.mean, numbers.variance, numbers.group_means):
        assert not statistic[1:].any()


def test_a_far_outlier_leaves_no_trace_of_its_value():
    frame = patients(300)[["age", "outcome"]]
    first, second = (
        summary_of(frame.assign(age=frame.age.mask(frame.index == 3, far)), 5)
        for far in (9999, 77777)
    )
    assert repr(first) == repr(second)
