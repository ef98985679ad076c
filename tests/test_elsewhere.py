"""A model at other sites and on later rows: holding out, `evaluate` and `--start-from`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import fedapp
from fedapp.arrays import pack, unpack
from fedapp.errors import FedappError
from fedapp.federation import protocol, sums
from fedapp.runs.metrics import metrics
from tests.guarded import Guarded
from tests.helpers import (
    TASKS,
    flags,
    metrics_of,
    model_of,
    patients,
    run,
    weights_of,
    with_outcomes,
)

QUICK = "--label", "outcome", "--cycles", 4, "--no-blend", "--no-baselines", "--importance", "never"
SUSPECTED = "may have been trained on some of the test rows"


@pytest.fixture
def five_files(tmp_path, site_files):
    paths = [*site_files, tmp_path / "steyr.csv", tmp_path / "wels.csv"]
    for seed, path in enumerate(paths[3:], 3):
        patients(200, seed).to_csv(path, index=False)
    return paths


def auc_of(model, path):
    frame = pd.read_csv(path)
    return roc_auc_score(frame.outcome == "well", model.predict_proba(frame)[:, 1])


def test_a_held_out_site_has_no_part_in_the_model_and_is_scored_whole(site_files):
    odd = patients(200, 9).assign(ward="Annex", extra=np.arange(200) % 7)
    odd.assign(cost=odd.cost * 1000).to_csv(site_files[1], index=False)
    options = {"label": "outcome", "cycles": 3, "baselines": True}
    finished = run(data=site_files, hold_out="Linz", **options)
    without = run(data=site_files[::2], **options)
    assert np.array_equal(finished.weights, without.weights)
    results = metrics(finished)
    assert results["test"] == metrics(without)["test"]
    held_out = results["held-out"]["test"]["federated"]
    with pytest.warns(fedapp.FedappWarning):
        assert held_out["auc"] == pytest.approx(auc_of(model_of(finished), site_files[1]), abs=0.01)
    assert held_out["rows"] == 200
    assert all(text in " ".join(finished.findings) for text in ("ward = Annex", "'cost' averages"))


@pytest.mark.slow
def test_one_real_site_that_is_held_out_sends_a_few_rounded_figures_and_no_sum(five_files):
    sites = Guarded(five_files)
    finished = sites.train(cycles=5, hold_out="wels")
    _, (_, call, reply) = (seen for seen in sites.wire.seen if seen[0] == "wels")
    assert isinstance(unpack(call.config["record"], protocol.Evaluation), protocol.Judge)
    auc = unpack(reply.record, protocol.Verdict).measures["auc"]
    assert (
        auc.value
        == round(auc.value, 3)
        == metrics(finished)["held-out"]["test"]["federated"]["auc"]
    )
    assert auc.value == pytest.approx(auc_of(model_of(finished), five_files[4]), abs=0.01)
    (own,) = (sites.folder(4) / "checks").iterdir()
    assert "Decision curve" in (own / "report.html").read_text()

    asked = protocol.Call("evaluate", call.config | {"record": pack(protocol.ProfileEach(None))})
    with pytest.raises(FedappError, match="outside a sum"):
        sites.client(4).prepare(asked)


@pytest.mark.parametrize(("rows", "cases"), [(19, 9), (200, 4)])
@pytest.mark.slow
def test_a_site_with_few_rows_or_cases_states_no_measure(five_files, rows, cases):
    few = patients(rows).assign(outcome=np.where(np.arange(rows) < cases, "ill", "well"))
    few.to_csv(five_files[4], index=False)
    finished = Guarded(five_files).train(cycles=1, hold_out="wels", classes="ill,well")
    assert not finished.held_out.verdicts["wels"].measures


def test_leaving_out_each_site_is_a_run_without_each(site_files):
    options = {"data": site_files, "label": "outcome", "hidden": "none"}
    turns = metrics(run(**options, hold_out_each=True))["left-out-in-turn"]
    for name, turn in turns["sites"].items():
        alone = metrics(run(**options, hold_out=name))["held-out"]["sites"][name]
        assert turn["intervals"]["federated"]["auc"] == alone["intervals"]["federated"]["auc"]
    aucs = [turn["test"]["federated"]["auc"] for turn in turns["sites"].values()]
    assert len(aucs) == 3
    assert min(aucs) <= turns["across-sites"]["auc"]["value"] <= max(aucs)


@pytest.mark.slow
def test_two_turns_do_not_differ_by_one_sites_update(five_files):
    """From equal first weights, the first sums of two runs would give that site's own."""

    def first_sums(**options):
        sites, updates = Guarded(five_files), []
        with pytest.MonkeyPatch.context() as patch:
            mean = sums.mean_update
            patch.setattr(sums, "mean_update", lambda *a: updates.append(a) or mean(*a))
            sites.train(cycles=1, bins=0, weight_decay=0, **options)
        starts = [c.weights for name, c, r in sites.wire.seen if r.arrays and name == "graz"]
        return [
            (mean(*own) - start) * own[1]
            for own, start in zip(updates[-2:], starts[-2:], strict=False)
        ]

    sites = Guarded(five_files, allow_single_updates=True)
    sites.train(cycles=1, bins=0, weight_decay=0, strategy="fedmedian")
    call, reply = next((c, r) for name, c, r in sites.wire.seen if name == "wels" and r.arrays)
    secret = (reply.arrays[0] - call.weights) * unpack(reply.record, protocol.Visited).rows
    without, whole = first_sums(hold_out_each=True)
    (same_start,) = first_sums(hold_out="wels")
    errors = [np.linalg.norm(whole - other - secret) for other in (same_start, without)]
    assert errors[0] < 0.5 * np.linalg.norm(secret)
    assert errors[1] > 3 * np.linalg.norm(secret)
    with pytest.raises(FedappError, match="--allow-single-updates"):
        Guarded(five_files).train(hidden="none", hold_out_each=True)


@pytest.mark.slow
def test_leaving_out_each_site_resumes_within_a_turn(five_files, tmp_path):
    options = {"cycles": 3, "hold_out_each": True}
    asked = []

    def is_lost(name, call):
        asked.append(call.method == "fit")
        return sum(asked) > 18

    with pytest.raises(FedappError, match="No answer"):
        Guarded(five_files).train(is_lost, tmp_path / "state", **options)
    sites = Guarded(five_files)
    resumed = sites.train(checkpoint=tmp_path / "state", resume=True, **options)
    assert sum(call.method == "fit" for _, call, _ in sites.wire.seen) == 3 * (5 * 4 + 5) - 16
    assert resumed.left_out == Guarded(five_files).train(**options).left_out


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_evaluate_scores_known_tables_on_their_test_rows_and_others_whole(cli, task_files, task):
    cli("simulate", *task_files[:2], *QUICK, *flags(TASKS[task]), "--out", "a")
    cli("evaluate", "a", *task_files[:2], "--out", "same", "--importance", "never")
    ours, before = (metrics_of(folder)["test"]["federated"] for folder in ("same", "a"))
    first = list(ours)[1]
    assert (ours["rows"], ours[first]) == pytest.approx((before["rows"], before[first]), abs=0.02)

    assert SUSPECTED not in cli("evaluate", "a", *task_files, "--by", "ward", "--out", "all")
    results = metrics_of("all")
    assert results.keys() == metrics_of("a").keys()
    assert [site["test-rows"] for site in results["sites"].values()] == [30, 40, 250]
    assert {path.name for path in Path("all").iterdir()} == {"metrics.json", "report.html"}
    assert "at each site" in Path("all/report.html").read_text()


def test_evaluate_reads_a_file_as_predict_does(cli, site_files):
    patients(600).assign(hospital=np.arange(600) % 3).to_csv("all.csv", index=False)
    cli("simulate", "all.csv", *QUICK, "--site-column", "hospital", "--drop", "cost", "--out", "a")
    frame = patients(300, 7).drop(columns="cost")
    frame.rename(columns={"age": "Alter"}).to_excel("new.xlsx", index=False)
    cli("evaluate", "a", "new.xlsx", "--rename", "Alter=age", "--out", "b")
    expected = log_loss(frame.outcome, fedapp.load("a").predict_proba(frame))
    assert metrics_of("b")["test"]["federated"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert fedapp.evaluate("a", frame, out="c")["test"] == metrics_of("b")["test"]
    assert "holds a model" in cli(
        "evaluate", "a", "new.xlsx", "--out", "a", "--overwrite", status=1
    )
    assert "--overwrite" in cli("evaluate", "a", "new.xlsx", "--out", "b", status=1)
    frame.assign(age="old").to_csv("text.csv", index=False)
    assert "should hold numbers" in cli("evaluate", "a", "text.csv", "--out", "d", status=1)


def test_a_table_that_was_split_up_is_scored_on_its_test_rows(cli, site_files):
    cli("simulate", site_files[2], *QUICK, "--seed", 5, "--out", "a")
    assert SUSPECTED not in cli("evaluate", "a", site_files[2], "--out", "b")
    ours, before = (metrics_of(folder)["test"]["federated"] for folder in "ba")
    assert (ours["rows"], ours["loss"]) == pytest.approx((before["rows"], before["loss"]))


@pytest.mark.slow
def test_rows_that_the_model_may_know_are_never_tested_in_silence(cli, site_files):
    cli("simulate", *site_files, *QUICK, "--out", "a")
    again = "simulate", *site_files, *QUICK, "--start-from"
    assert SUSPECTED not in cli(*again, "a", "--out", "same")
    assert SUSPECTED in cli(*again, "a", "--split-seed", 1, "--out", "moved")
    assert SUSPECTED in cli(*again, "moved", "--out", "inherited")
    pd.concat([pd.read_csv(site_files[0]), patients(50, 8)]).to_csv(site_files[0], index=False)
    assert f"{SUSPECTED} at graz," in cli(*again, "a", "--out", "grown")
    assert SUSPECTED in Path("grown/report.html").read_text().partition("<h2>")[0]
    assert f"{SUSPECTED} at graz," in cli("evaluate", "a", *site_files, "--out", "checked")


def test_persons_keep_their_side_when_rows_are_added(cli):
    frame = patients(600).assign(person=np.arange(600) // 2)
    for rows, start in ((400, ()), (600, ("--start-from", "400"))):
        frame[:rows].to_csv("all.csv", index=False)
        printed = cli("simulate", "all.csv", *QUICK, "--id-column", "person", *start, "--out", rows)
    assert SUSPECTED not in printed


@pytest.mark.parametrize("model", [("--no-blend",), pytest.param((), marks=pytest.mark.slow)])
def test_going_on_keeps_the_encoding_and_what_was_learnt(cli, model):
    patients(1500).to_csv("q1.csv", index=False)
    later = patients(200, 1).assign(ward="Annex", score=np.arange(200) % 9)
    later.loc[:9, "outcome"] = "moved"
    later.to_csv("q2.csv", index=False)
    options = "--label", "outcome", "--no-baselines", "--cycles"
    cli("simulate", "q1.csv", *model, *options, 20, "--drop", "cost", "--out", "a")
    printed = cli("simulate", "q2.csv", "--start-from", "a", *options[2:], 2, "--out", "b")
    assert all(text in printed for text in ("ward = Annex", "place for 'score',", "no class moved"))
    assert fedapp.load("a").schema == fedapp.load("b").schema
    assert weights_of("a") != weights_of("b")
    unseen = patients(1000, 2)
    before, after = (log_loss(unseen.outcome, fedapp.load(r).predict_proba(unseen)) for r in "ab")
    assert after < 1.1 * before
    for wrong in (("--hidden", 7), ("--bins", 3), ("--hold-out-each",)):
        assert "--start-from" in cli("simulate", "q2.csv", "--start-from", "a", *wrong, status=1)


def test_a_model_of_format_1_is_evaluated_and_gone_on_from(cli):
    stored = Path(__file__).parent / "stored" / "format-1"
    for name in ("relu", "sigmoid"):
        printed = cli("evaluate", stored / "runs" / name, stored / "linz.csv", "--out", name)
        assert SUSPECTED in printed
    cli("simulate", stored / "linz.csv", "--start-from", stored / "runs" / "relu", "--out", "b")
    assert json.loads(Path("b/schema.json").read_text())["format"] == 2


def test_a_private_run_has_one_noised_score_from_a_held_out_site(tmp_path, seeded_noise):
    with_outcomes(patients(900)).assign(site=np.arange(900) % 3).to_csv(path := tmp_path / "a.csv")
    options = {"data": path, "site_column": "site", "dp_epsilon": 8, "cycles": 1}
    finished = run(**options, **TASKS["classification"], hold_out="2")
    assert finished.held_out.verdicts["2"].federated.rows == 60
    assert not finished.held_out.verdicts["2"].measures
    assert not finished.offsets
    with pytest.raises(FedappError, match="whole epsilon again"):
        run(**options, **TASKS["classification"], hold_out_each=True)


@pytest.mark.slow
def test_evaluating_at_real_sites_keeps_to_their_terms(cli, site_files):
    cli("simulate", *site_files, *QUICK, "--out", "a")
    sites = Guarded(site_files, max_epsilon=5)
    with pytest.raises(FedappError, match="requires --dp-epsilon"):
        sites.evaluate("a")
    assert sites.evaluate("a", dp_epsilon=4).examination.overall.federated.rows == 30 + 40 + 50
    assert sites.client().ledger.spent() == 4

    two = Guarded(site_files[:2])
    assert not two.evaluate("a").examination.scores["federated"].sums
    assert Guarded(site_files[:2], allow_single_updates=True).evaluate("a").examination.importance
    text = pd.read_csv(site_files[0]).assign(age=lambda frame: np.where(frame.age > 50, "old", "x"))
    text.to_csv(site_files[0], index=False)
    with pytest.raises(FedappError, match="'age' as a number, but graz reads a category"):
        two.evaluate("a")


@pytest.mark.slow
def test_a_site_keeps_its_check_of_each_table(cli, site_files):
    cli("simulate", *site_files, *QUICK, "--out", "a")
    sites = Guarded(site_files)
    for seed in (7, 7, 8):
        patients(100, seed).to_csv(site_files[0], index=False)
        sites.evaluate("a")
    assert len(list((sites.folder() / "checks").iterdir())) == 2


def test_times_in_another_unit_and_a_horizon_past_them_are_named(cli):
    frame = with_outcomes(patients(400))
    frame.to_csv("days.csv", index=False)
    frame.assign(days=frame.days / 365).to_csv("years.csv", index=False)
    options = *flags(TASKS["survival"]), "--hidden", "none", "--horizon", "100,5000"
    assert "followed beyond 5000" in cli("simulate", "days.csv", *options, "--out", "a")
    assert "'days' averages" in cli("evaluate", "a", "years.csv", "--out", "b")
