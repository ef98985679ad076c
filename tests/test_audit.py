import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from fedapp.privacy.audit import audit, audit_sums
from tests.helpers import run


def test_the_attacks_figures_equal_scikit_learns():
    is_member = np.arange(4000) % 2
    losses = np.random.default_rng(0).normal(100 - 10 * is_member, 15)
    result = audit(audit_sums(losses[1::2], losses[::2]))
    wrong, right, _ = roc_curve(is_member, -losses)
    assert result.auc.value == pytest.approx(roc_auc_score(is_member, -losses))
    assert result.true_positive_rate.value == pytest.approx(
        np.interp(0.01, wrong, right), abs=0.005
    )
    # Hanley and McNeil
    assert result.auc.high - result.auc.low == pytest.approx(2 * 1.96 * 0.0084, rel=0.2)


def test_the_interval_covers_chance_over_many_small_sites():
    rng = np.random.default_rng(0)
    results = [audit(sum(audit_sums(*rng.random((2, 12))) for _ in range(10))) for _ in range(300)]
    assert 0.92 < np.mean([r.auc.low < 0.5 < r.auc.high for r in results]) < 0.99
    assert np.mean([r.true_positive_rate.value for r in results]) == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize("partition", ["iid", "shards"])
@pytest.mark.slow
def test_an_overfitted_model_is_found_out_and_an_untrained_one_is_not(public_data, partition):
    options = {
        "data": "location",
        "clients": 8,
        "partition": partition,
        "strategy": "sequential",
        "early_stopping": False,
    }
    overfitted = run(cycles=25, learning_rate=0.3, weight_decay=0, **options).examination.audit
    untrained = run(cycles=1, learning_rate=1e-12, **options).examination.audit
    assert overfitted.auc.low > 0.65
    assert untrained.auc.low < 0.5 < untrained.auc.high
