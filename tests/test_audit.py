import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from fedapp.learning.audit import AUDIT_BINS, audit
from fedapp.learning.metrics import Counts
from tests.helpers import run


def test_the_attacks_figures_equal_scikit_learns():
    rng = np.random.default_rng(0)
    is_member = np.arange(4000) % 2
    bins = rng.normal(100 + 10 * is_member, 15).astype(int)
    result = audit(Counts.of(is_member * AUDIT_BINS + bins))
    wrong, right, _ = roc_curve(is_member, bins)
    assert result.auc.value == pytest.approx(roc_auc_score(is_member, bins))
    assert result.true_positive_rate.value == pytest.approx(np.interp(0.01, wrong, right))
    assert result.auc.high - result.auc.low == pytest.approx(
        2 * 1.96 * 0.0084, rel=0.2
    )  # Hanley and McNeil


@pytest.mark.parametrize("partition", ["iid", "shards"])
def test_an_overfitted_model_is_found_out_and_an_untrained_one_is_not(public_data, partition):
    options = {
        "data": "location",
        "clients": 8,
        "partition": partition,
        "strategy": "sequential",
        "early_stopping": False,
    }
    overfitted = run(cycles=25, learning_rate=0.3, weight_decay=0, **options).audit
    untrained = run(cycles=1, learning_rate=1e-12, **options).audit
    assert overfitted.auc.low > 0.65
    assert untrained.auc.low < 0.5 < untrained.auc.high
