"""Sites whose files differ, and what their summaries keep back."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedapp.errors import FedappError
from fedapp.federation.site.client import SiteClient
from fedapp.tables.splits import Split
from fedapp.tables.summary import summarise
from tests.helpers import ROOT, metrics_of, patients, run, table_of


def change(path, how):
    how(pd.read_csv(path)).to_csv(path, index=False)


def findings(site_files, **settings):
    return " ".join(run(data=site_files, label="outcome", cycles=2, **settings).findings)


def test_clean_sites_give_no_finding(site_files):
    assert findings(site_files) == ""


@pytest.mark.parametrize(
    ("how", "finding"),
    [
        (lambda t: t.drop(columns="cost"), "sparse at linz: 'cost'"),
        (lambda t: t.assign(ward=None), "sparse at linz: 'ward'"),
        (lambda t: t.replace({"Ost": "West"}), "Only linz reports ward = West"),
        (
            lambda t: t.assign(outcome=t.outcome.mask(t.age > 80, "dead")),
            "Only linz reports outcome = dead",
        ),
        (lambda t: t.assign(weight=t.weight * 2.2046), "'weight' averages 16"),
        (lambda t: t.assign(cost=t.cost * 100), "at linz, but"),
        (lambda t: t.assign(outcome=t.outcome.mask(t.index < 7)), "left out: 7 at linz"),
        (
            lambda t: t.assign(outcome=t.outcome.mask(t.index < 12, t.ward + t.smoker)),
            "rare at a site is not named",
        ),
    ],
)
def test_differences_are_handled_and_shown(site_files, how, finding):
    change(site_files[1], how)
    assert finding in findings(site_files)


def test_unlabelled_rows_are_counted_at_their_own_site(tmp_path):
    table = patients(300).assign(site=np.repeat(["a", "b", "c"], 100))
    table.loc[[*range(110, 117), *range(250, 255)], "outcome"] = None
    table.to_csv(tmp_path / "all.csv", index=False)
    assert "left out: 7 at b, 5 at c." in findings([tmp_path / "all.csv"], site_column="site")


def test_columns_that_give_away_the_label_are_pointed_out(site_files):
    for path in site_files:
        change(
            path, lambda t: t.assign(drug=t.outcome + "x", bill=(t.outcome == "ill") * 90 + t.age)
        )
    found = findings(site_files)
    assert found.count("gives away") == 2
    assert "'bill'" in found
    assert "'drug'" in found


def test_another_letter_case_at_one_site_is_no_difference(site_files):
    before = run(data=site_files, label="outcome", cycles=2)
    change(
        site_files[1],
        lambda t: t.assign(outcome=t.outcome.str.upper(), ward=t.ward.str.lower()).rename(
            columns=str.upper
        ),
    )
    after = run(data=site_files, label="outcome", cycles=2)
    assert after.schema == before.schema
    assert after.weights.tobytes() == before.weights.tobytes()


@pytest.mark.parametrize(
    ("how", "message", "remedy"),
    [
        (
            lambda t: t.assign(smoker=(t.smoker == "yes") * 1),
            "'smoker' holds text at graz, but numbers at linz.*--recode",
            {"recode": "smoker:1=yes,smoker:0=no"},
        ),
        (
            lambda t: t.assign(outcome=(t.outcome == "ill") * 1),
            "0, 1 at linz.*ill, well at graz.*--recode|ill, well at graz.*0, 1 at linz.*--recode",
            {"recode": "outcome:1=ill,outcome:0=well"},
        ),
        (
            lambda t: t.replace({"ill": "krank", "well": "gesund"}),
            "gesund, krank at linz",
            {"recode": "outcome:krank=ill,outcome:gesund=well"},
        ),
    ],
)
def test_contradictions_stop_the_run_until_a_setting_mends_them(site_files, how, message, remedy):
    before = run(data=site_files, label="outcome", cycles=2)
    change(site_files[1], how)
    with pytest.raises(FedappError, match=message):
        run(data=site_files, label="outcome")
    after = run(data=site_files, label="outcome", cycles=2, **remedy)
    assert after.weights.tobytes() == before.weights.tobytes()


def test_a_planted_name_is_in_no_message_and_no_file(cli, site_files, monkeypatch):
    def plant(table):
        table["patient"] = [f"Person {row}" for row in table.index]
        table["surname"] = [f"Family {row % 25}" for row in table.index]
        table["note"] = [f"Seen on day {row} with a cough." for row in table.index]
        table.loc[3, ["patient", "note"]] = "Quillfeather", "Mrs Quillfeather has a cough."
        table.loc[:9, "surname"] = "Quillfeather"
        table.loc[5:8, "ward"] = "Quillfeather"
        table.loc[9:11, "outcome"] = "Quillfeather"
        return table

    for path in site_files:
        change(path, plant)
    sent = []

    def spy(client, record, release=SiteClient.release):
        sent.append(repr(packed := release(client, record)))
        return packed

    monkeypatch.setattr(SiteClient, "release", spy)

    options = "--label", "outcome", "--cycles", 2, "--no-blend", "--workers", 1
    printed = cli("simulate", *site_files, *options, "--out", "a")

    stored = [path.read_bytes().decode("latin-1") for path in Path("a").iterdir()]
    everything = "".join([printed, *sent, *stored]).lower()
    assert "nord" in "".join(sent).lower()
    assert "quillfeather" not in everything
    assert "name a person: 'patient', 'surname'" in printed


def test_inspect_shows_exactly_the_summary_that_is_sent(cli, site_files):
    shown = json.loads(cli("inspect", site_files[0], "--label", "outcome", "--json"))
    sent = run(data=site_files, label="outcome", cycles=1).summaries["graz"]
    assert shown["categories"] == sent.categories
    np.testing.assert_array_equal(shown["numbers"]["group_means"], sent.numbers.group_means)
    table = cli("inspect", site_files[0], "--label", "outcome")
    assert all(text in table for text in ("108 training", "date, in days", "Nord: ", "ill: "))


def test_one_table_that_is_split_up_withholds_nothing(tmp_path):
    table = patients(200)
    table.loc[:3, "ward"] = "Annex"
    table.to_csv(tmp_path / "all.csv", index=False)
    schema = run(data=[tmp_path / "all.csv"], label="outcome", clients=16, cycles=1).schema
    assert "Annex" in schema.categories[1].values


@pytest.mark.slow
def test_real_files_need_next_to_nothing(cli, public_data):
    cli(
        "simulate",
        *public_data.glob("heart/*.data"),
        "--config",
        ROOT / "configs/heart.toml",
        "--no-baselines",
        "--out",
        "h",
    )
    cli(
        "simulate",
        public_data / "bank/bank.csv",
        "--label",
        "y",
        "--no-baselines",
        "--no-blend",
        "--out",
        "b",
    )
    telco = public_data / "telco/Telco-Customer-Churn.csv"
    printed = cli(
        "simulate", telco, "--label", "Churn", "--no-baselines", "--cycles", 20, "--out", "t"
    )
    assert len(metrics_of("h")["sites"]) == 4
    assert all(metrics_of(name)["test"]["federated"]["auc"] > 0.83 for name in "hbt")
    assert "name a person: 'customerID'" in printed
    assert "TotalCharges" in [
        n["name"] for n in json.loads(Path("t/schema.json").read_text())["numbers"]
    ]


def test_one_persons_many_rows_do_not_get_a_category_named(site_files):
    for path in site_files:
        change(path, lambda t: t.assign(who=t.index // 6, ward=t.ward.mask(t.index < 24, "Annex")))
    assert "Annex" in repr(run(data=site_files, label="outcome", cycles=1).summaries)
    assert "Annex" not in repr(
        run(data=site_files, label="outcome", cycles=1, id_column="who").summaries
    )


def test_repeat_visits_give_away_no_person():
    who = np.arange(150) // 10
    visits = (
        patients(15)
        .iloc[who]
        .assign(
            patient=who + 500,
            name=[f"Huber{i}" for i in who],
            contact=[f"h{i}@x.at" for i in who],
            insured=who * 7919 + 10**9,
        )
    )
    nothing = np.arange(0)
    summary = summarise(
        table_of(visits, id_column="patient"), Split(np.arange(150), nothing, nothing), 5
    )
    assert summary.identifiers == ["contact", "insured", "name"]
    assert not np.isin(visits.cost, summary.numbers.group_means).any()
    assert "patient" in table_of(visits).identifiers


def test_a_telltale_column_is_found_however_the_table_is_split(tmp_path):
    table = patients(300)
    table.assign(drug=table.outcome + "x").to_csv(tmp_path / "all.csv", index=False)
    assert "'drug' all but" in findings([tmp_path / "all.csv"], clients=64, partition="shards")
