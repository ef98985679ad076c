"""Tables as other programs export them: containers, layouts, codes, lists, dates and persons."""

import io
import zipfile
from datetime import date, time

import numpy as np
import onnxruntime
import openpyxl
import pandas as pd
import pyreadstat
import pytest

import fedapp
from fedapp.api.onnx_export import to_onnx
from fedapp.errors import FedappError
from fedapp.federation.site.data import read_table
from fedapp.settings import Holdout, Reading
from fedapp.tables.splits import own_split
from tests.guarded import Guarded
from tests.helpers import model_of, patients, run, scored, table_of

CLEAN = patients(120).sort_values("smoker").reset_index(drop=True).fillna({"ward": "West"})
CLEAN = CLEAN[["smoker", "age", "cost", "weight", "admitted", "ward", "outcome"]]
TEXT = CLEAN.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)
ROWS = CLEAN.astype(object).where(CLEAN.notna(), None).to_numpy().tolist()
NAMES = list(CLEAN)


def text(content):
    return lambda path: path.write_text(content, encoding="utf-8")


def dated(form):
    return text(CLEAN.to_csv(index=False, date_format=form))


def archive(**members):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            for name, content in members.items():
                file.writestr(name, content)

    return write


def workbook(*top, rows=ROWS, merged=(), sheets=()):
    def write(path):
        book = openpyxl.Workbook()
        for row in (*top, *rows):
            book.active.append(row)
        for cells in merged:
            book.active.merge_cells(cells)
        for place, lines in enumerate(sheets):
            sheet = book.create_sheet(f"Read me {place}", 0)
            for line in lines:
                sheet.append(line)
        book.save(path)

    return write


def as_bytes(write):
    write(content := io.BytesIO())
    return content.getvalue()


def with_labels(write):
    coded = CLEAN.assign(smoker=(CLEAN.smoker == "yes") * 1, admitted=CLEAN.admitted.dt.date)
    return lambda path: write(coded, path, variable_value_labels={"smoker": {0: "no", 1: "yes"}})


def with_dates(change):
    return [[*row[:4], change(place, row[4]), *row[5:]] for place, row in enumerate(ROWS)]


def half_swapped(_, day):
    return date(day.year, day.day, day.month) if day.day <= 12 else f"{day:%d/%m/%Y}"


def with_subtotals(form, end=""):
    groups = (
        rows.to_csv(index=False, header=False) + f"{form.format(name)},7,7,,,,{len(rows)}\n"
        for name, rows in CLEAN.groupby("smoker")
    )
    return text(f"{HEADER}\n{''.join(groups)}{end}")


NO_SMOKERS = int((CLEAN.smoker == "no").sum())
SUMS = CLEAN.age.sum(), round(CLEAN.cost.sum(), 2)
CODEBOOK = [["column", "meaning"], *([name, "see the protocol"] for name in NAMES)]
FORMS = {
    "folder.zip": archive(**{"a/t.csv": TEXT, "__MACOSX/a/._t.csv": "x", "README.txt": "Hello"}),
    "book.zip": archive(**{"t.xlsx": as_bytes(workbook(NAMES))}),
    "stata.dta": with_labels(pyreadstat.write_dta),
    "spss.sav": with_labels(pyreadstat.write_sav),
    "sas.xpt": lambda path: pyreadstat.write_xport(CLEAN, path),
    "stata-missing.csv": text(CLEAN.to_csv(index=False, na_rep=".a")),
    "sas-dates.csv": dated("%d%b%Y"),
    "sas-moments.csv": dated("%d%b%y:%H:%M:%S"),
    "zones.csv": dated("%Y-%m-%d %H:%M:%S CEST"),
    "weekdays.csv": dated("%A, %B %d, %Y"),
    "serials.xlsx": workbook(
        NAMES, rows=with_dates(lambda i, d: d if i % 3 else (d - pd.Timestamp("1899-12-30")).days)
    ),
    "merged-down.xlsx": workbook(
        NAMES, merged=[f"A2:A{NO_SMOKERS + 1}", f"A{NO_SMOKERS + 2}:A121"]
    ),
    "band.xlsx": workbook(["Person", "", "Stay", "", "", "Place", "End"], NAMES, merged=["C1:E1"]),
    "two-rows.xlsx": workbook(
        [*NAMES[:2], "Measured", "", *NAMES[4:]],
        ["", "", "cost", "weight", "", "", ""],
        merged=["A1:A2", "B1:B2", "C1:D1", "E1:E2", "F1:F2", "G1:G2"],
    ),
    "two-rows.csv": text(f"smoker,age,Measured,,admitted,ward,outcome\n,,cost,weight,,,\n{BODY}"),
    "read-me.xlsx": workbook(NAMES, sheets=[[["Exported in March."]], CODEBOOK]),
    "totals.xlsx": workbook(NAMES, rows=[*ROWS, [], ["Total", *SUMS, None, None, None, 120]]),
    "sums.csv": text(f"{TEXT},{SUMS[0]},{SUMS[1]},,,,120\n"),
    "subtotals.csv": with_subtotals("{} Total", ",,,,,,\nGrand Total,7,7,,,,120\n"),
    "subtotal.csv": with_subtotals("Subtotal"),
    "compact-dates.csv": dated("%Y%m%d"),
    "units.csv": text(f"{HEADER}\n,years,EUR,kg,,,\n{BODY}"),
    "one-unit.csv": text(f"{HEADER}\n,-,$,-,,,\n{BODY}"),
    "fixed-width.csv": text(TEXT.replace("Ost", "Ost\0")),
    "survey.csv": text(
        f"{HEADER}\n{','.join(f'What is {n}?' for n in NAMES)}\n"
        + ",".join(['"{""ImportId"":""QID""}"'] * 7)
        + f"\n{BODY}"
    ),
    "r.tsv": text(CLEAN.to_csv(sep="\t", quoting=2, na_rep="NA").replace('""\t', "", 1)),
    "r.txt": text(CLEAN.to_csv(sep=" ", quoting=2, na_rep="NA").replace('"" ', "", 1)),
    "rows-end-in-commas.csv": text(f"{HEADER}\n" + BODY.replace("\n", ",\n")),
    "header-ends-in-a-comma.csv": text(f"{HEADER},\n{BODY}"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    text(TEXT)(path := tmp_path_factory.mktemp("clean") / "clean.csv")
    model = model_of(run(data=path, label="outcome", hidden="none"))
    return read_table(path, Reading(label="outcome")), model, model.predict_proba(path)


@pytest.mark.filterwarnings("ignore::fedapp.FedappWarning")
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_clean_table_in_training_and_in_predict(tmp_path, clean, name):
    FORMS[name](path := tmp_path / name)
    table, model, chances = clean
    assert read_table(path, Reading(label="outcome")).digest == table.digest
    np.testing.assert_array_equal(model.predict_proba(path), chances)


@pytest.mark.parametrize(
    ("name", "write", "complaint", "remedy"),
    [
        (
            "a.zip",
            archive(**{"2023.csv": "x", "2024.csv": TEXT}),
            "2023.csv, 2024",
            {"sheet": "2024.csv"},
        ),
        (
            "a.xlsx",
            workbook(NAMES, sheets=[[NAMES, *ROWS[:5]]]),
            "Read me 0, Sheet",
            {"sheet": "Sheet"},
        ),
        (
            "a.xlsx",
            workbook(NAMES, rows=with_dates(half_swapped)),
            "Excel has swapped",
            {"date_order": "day-first"},
        ),
        (
            "a.csv",
            text(CLEAN.assign(x=1).rename(columns={"x": "Outcome"}).to_csv(index=False)),
            "several columns called 'outcome'",
            {"rename": ("outcome (2)=x",), "drop": ("x",)},
        ),
    ],
)
def test_what_is_ambiguous_is_named_and_its_remedy_works(
    tmp_path, clean, name, write, complaint, remedy
):
    write(path := tmp_path / name)
    with pytest.raises(FedappError, match=complaint):
        read_table(path, Reading(label="outcome"))
    assert read_table(path, Reading(label="outcome", **remedy)).digest == clean[0].digest


@pytest.mark.parametrize(
    "content",
    [
        TEXT + "total,63,12.5,70,2021-01-01,Ost,ill\n",  # a kind of surgery, say
        TEXT + ",63,12.5,,,,\n",
        f"{HEADER}\nyes,ND,QNS,ND,2021-01-01,Ost,ill\n{BODY}",
    ],
)
def test_an_odd_row_of_data_is_no_total_and_no_description(tmp_path, content):
    text(content)(path := tmp_path / "a.csv")
    table = read_table(path, Reading(label="outcome", numeric=("age", "cost", "weight")))
    assert table.rows + table.unlabelled[""] == 121


def test_a_whole_column_of_day_numbers_is_named():
    assert "If they are dates" in column("x", range(44000, 44100)).notes[0]
    assert not column("x", range(20000, 90000, 700)).notes


def test_a_repeated_header_is_numbered():
    frame = CLEAN.assign(a=CLEAN.age, b=-CLEAN.age).rename(columns={"a": "Done?", "b": "done?"})
    table = table_of(frame)
    assert table.numbers[table.number_names.index("done? (2)")].tolist() == list(-CLEAN.age)


def column(header, cells, rows=200):
    cells = np.resize(np.array(cells, object), rows)
    return table_of(pd.DataFrame({header: cells, "z": np.arange(rows) ** 0.5, "outcome": "a"}))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["20:30", "7:05:24 PM", "12:00 am", "0:45"], [20.5, 19.09, 0, 0.75]),
        ([time(8, 15), time(23, 0)], [8.25, 23]),
        (["30.50-", "1,200.25-", "7"], [-30.5, -1200.25, 7]),
        (["08", "12", "01"], [8, 12, 1]),
        (
            ["1,2", "1,3", "1,4", "2,3", "2,4", "3,4", "3,1", "2"],
            [1.2, 1.3, 1.4, 2.3, 2.4, 3.4, 3.1, 2],
        ),
        (["01.1970", "02.1970"], [0, 31]),
        (["1970-02", "03/1970"], [31, 59]),
        (["2024-01-01 12:00 Europe/Vienna", "1 Jan 1970 6:00 PM PST"], [19723.5, 0.75]),
    ],
)
def test_numbers_in_other_forms(cells, expected):
    np.testing.assert_allclose(column("x", cells).numbers[0, : len(cells)], expected)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x", ["0389", "389", "4280", "042"]),
        ("x", ["02139", "10001", "94105"]),
        ("x", ["345.1", "345.10", "250.0", "250.00", "V45"]),
        ("x", [*map(str, range(400, 440)), "V45.1", "E888"]),
        ("x", ["1:16", "1:32", "1:40"]),
        ("icd9", ["345.1", "345.10"]),
        ("discharge_disposition_id", list(map(str, range(1, 27)))),
        ("x", ["Linz, Austria", "Graz, Austria", "Ulm, Germany"]),
    ],
)
def test_codes_are_categories_and_stay_apart(header, cells):
    table = column(header, cells)
    assert (set(table.texts[header].categories), table.lists) == (set(cells), set())


@pytest.mark.parametrize("header", ["years_at_address", "lines of code", "number_diagnoses"])
def test_a_count_is_no_identifier_for_a_word_in_its_header(header):
    assert header in column(header, np.arange(90) * 7 % 90).number_names


@pytest.mark.parametrize("more", [[], ["4,1,3"]])
def test_numbered_options_are_a_list(more):
    assert column("x", ["1", "1,2", "1,3", "1,4", "2,3", "2,4", "3,4", *more]).lists == {"x"}


@pytest.mark.parametrize(("one", "other"), [("{} g/dL", "{} mmol/L"), ("${}", "{} €")])
def test_stated_units_must_agree_between_sites_and_with_the_model(site_files, one, other):
    def with_unit(form):
        return patients(90).assign(cost=lambda frame: frame.cost.map(form.format))

    for path, form in zip(site_files, (one, "{}", other), strict=True):
        with_unit(form).to_csv(path, index=False)
    options = {"label": "outcome", "hidden": "none"}
    with pytest.raises(FedappError, match="'cost' has the unit"):
        run(data=site_files, **options)
    assert "cost" in run(data=site_files, numeric="cost", **options).schema.kinds
    model = model_of(run(data=site_files[:2], **options))
    with pytest.raises(FedappError, match="in the model's training, but"):
        model.predict(with_unit(other)[:1])
    assert len(model.reading_with(numeric=("cost",)).predict(with_unit(other))) == 90


def test_a_scale_with_a_few_labelled_points_stays_numbers(tmp_path):
    frame = pd.DataFrame({"pain": [*range(11), 98, 99], "sex": [1, 2] * 6 + [9], "outcome": "a"})
    labels = {"pain": {0: "no pain", 98: "Refused", 99: "Unknown"}, "sex": {1: "f", 2: "m", 9: "x"}}
    pyreadstat.write_sav(frame, path := tmp_path / "a.sav", variable_value_labels=labels)
    assert "98 means 'Refused'" in read_table(path, Reading(label="outcome")).notes[0]
    table = read_table(path, Reading(label="outcome", missing=("98",), recode=("sex:9=",)))
    np.testing.assert_array_equal(table.numbers[0], [*range(11), np.nan, np.nan])
    assert list(table.texts["sex"].categories) == ["f", "m"]
    assert "sex" in read_table(path, Reading(label="outcome", numeric=("sex",))).number_names


def test_a_stored_category_still_knows_other_spellings(tmp_path):
    frame = patients(200).assign(dose=lambda f: np.where(f.outcome == "ill", "2.5", "10"))
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    model = model_of(run(data=path, label="outcome", categorical="dose", hidden="none"))
    other = frame.replace({"dose": {"2.5": "2.50"}, "smoker": {"yes": "TRUE", "no": "FALSE"}})
    np.testing.assert_array_equal(model.predict_proba(other), model.predict_proba(frame))


@pytest.mark.slow
def test_sites_may_spell_yes_and_no_in_their_own_ways(site_files):
    def weights(*spellings):
        for seed, (path, (yes, no)) in enumerate(zip(site_files, spellings, strict=True)):
            frame = patients(150, seed).replace({"ill": yes, "well": no, "yes": yes, "no": no})
            frame.to_csv(path, index=False)
        finished = Guarded(site_files).train(cycles=1)
        return finished.weights.tobytes(), finished.findings

    assert weights(*[("yes", "no")] * 3) == weights(("yes", "no"), ("TRUE", "FALSE"), ("Y", "N"))


@pytest.mark.parametrize(("name", "far"), [("age", -999999), ("admitted", "9999-12-31")])
@pytest.mark.parametrize("sites", [{"clients": 4}, {"site_column": "site"}])
def test_a_far_value_leaves_the_other_rows_their_signal(tmp_path, name, far, sites):
    frame = patients(1200).assign(site=np.arange(1200) % 3).astype({name: str})
    usual = pd.to_numeric(frame.age) if name == "age" else pd.to_datetime(frame.admitted)
    frame["outcome"] = np.where(usual > usual.median(), "ill", "well")
    frame.loc[::11, name] = str(far)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    options = {"data": path, "label": "outcome", "columns": name, "cycles": 8, **sites}
    finished = run(**options)
    assert scored(finished)["accuracy"] > 0.88
    assert any(f"{name!r} has values near" in note for note in finished.findings)
    assert not any("values near" in note for note in run(**options, missing=str(far)).findings)


def histories(rows, seed, separator):
    rng, illnesses = np.random.default_rng(seed), np.array(["gout", "COPD", "a+b", "stroke", "flu"])
    has = rng.random((rows, 5)) < 0.35
    cells = [separator.join(rng.permutation(illnesses[own])) for own in has]
    chance = np.where(has[:, 0] & ~has[:, 1], 0.95, 0.05)
    return pd.DataFrame(
        {"history": cells, "outcome": np.where(rng.random(rows) < chance, "ill", "well")}
    )


def test_a_list_has_an_input_for_each_option_that_enough_rows_have(site_files):
    for seed, (path, separator) in enumerate(zip(site_files, (",", "; ", "|"), strict=True)):
        frame = histories(300, seed, separator)
        frame.loc[:2, "history"] = separator.join(["gout", "leprosy"])
        frame.to_csv(path, index=False)
    sites = Guarded(site_files)
    finished = sites.train(hidden="none")
    assert set(finished.schema.categories[0].values) == {"", "gout", "COPD", "a+b", "stroke", "flu"}
    assert not any(b"leprosy" in reply.record for _, _, reply in sites.wire.seen)
    assert scored(finished)["accuracy"] > 0.9
    terms = {own.term: own.estimate for own in finished.coefficients}
    assert terms["history has gout"].low > 0 > terms["history has COPD"].high
    with pytest.warns(fedapp.FedappWarning, match="'history' in 1 rows"):
        model_of(finished).predict(pd.DataFrame({"history": ["flu, plague", "gout"]}))


@pytest.mark.slow
def test_a_list_in_onnx_and_under_differential_privacy(tmp_path, seeded_noise):
    (frame := histories(4000, 0, ", ")).to_csv(path := tmp_path / "a.csv", index=False)
    finished = run(data=path, label="outcome", dp_epsilon=8, clients=2, cycles=10)
    assert sum(finished.summaries["1"].categories["history"].values()) < 1.1 * 1600
    assert scored(finished)["accuracy"] > 0.85
    session = onnxruntime.InferenceSession(to_onnx(model := model_of(finished)))
    _, chances = session.run(None, {"history": frame.history.str.upper().to_numpy(object)})
    np.testing.assert_allclose(chances, model.predict_proba(frame), atol=1e-5)


def sides(table):
    split = own_split(table, np.arange(table.rows), Holdout())
    return split.training, split.validation, split.test


@pytest.mark.parametrize("options", [{}, {"drop": ("patient_nbr",)}, {"columns": ("age",)}])
def test_a_repeating_persons_number_keeps_their_rows_together(options):
    persons = np.random.default_rng(0).integers(10**4, 10**9, 100).repeat(3)
    table = table_of(patients(300).assign(patient_nbr=persons), **options)
    assert "patient_nbr" not in table.number_names
    assert sum(len(set(persons[rows])) for rows in sides(table)) == 100
    assert "seems to number persons" in table.notes[0]


def test_copies_stay_on_one_side_and_rows_that_are_equal_by_chance_do_not():
    frame = patients(100).iloc[np.arange(400) % 100].assign(row_id=np.arange(400) * 3)
    assert sum(len(set(rows % 100)) for rows in sides(table_of(frame))) == 100
    assert table_of(frame, together=False).originals is None
    assert table_of(patients(2000)[["smoker", "ward", "outcome"]]).originals is None


def test_each_column_that_is_left_out_is_named_with_its_reason_and_a_remedy(site_files):
    rng, rows = np.random.default_rng(0), 300
    words = np.array(["pain", "since", "the", "left", "fell", "day", "no", "well"])
    columns = {
        "name": ([f"Kim {n % 9}" for n in range(rows)], "name a person", {"categorical": "name"}),
        "nr": (np.arange(rows), "counts the rows", {"numeric": "nr"}),
        "order_id": (rng.integers(0, 9999, rows), "header and its many", {"numeric": "order_id"}),
        "moment": (rng.integers(16e8, 17e8, rows), "same great length", {"numeric": "moment"}),
        "dose": (
            [f"{n}" if n % 3 else "n.d." + "x" * n for n in range(rows)],
            "hardly repeats",
            {"numeric": "dose"},
        ),
        "notes": (
            [" ".join(own) for own in rng.choice(words, (30, 9))] * 10,
            "free text",
            {"categorical": "notes"},
        ),
        "room": (np.arange(rows) % 75, "too few rows at a site", {"min_count": 1}),
        "planet": ("Earth", "one value", {}),
        "later": (None, "it is empty", {}),
    }
    frame = patients(rows).assign(**{name: cells for name, (cells, _, _) in columns.items()})
    for path in site_files:
        frame.to_csv(path, index=False)
    options = {"data": site_files, "label": "outcome", "cycles": 1}
    notes = run(**options, categorical="room").findings
    for name, (_, reason, remedy) in columns.items():
        assert [reason in note for note in notes if f"'{name}'" in note] == [True], name
        if remedy:
            assert name in run(**{"categorical": "room"} | options | remedy).schema.kinds


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        (
            ("--hidden", 0),
            "cannot be '0'. Give at most 16 values, with commas between. Give a whole",
        ),
        (("--dropout", 1), "Give a number: at least 0, below 1."),
        (("--cycles", "many"), "Give a whole number: at least 0, at most 100000."),
        (("--dp-public", "score"), "Did you mean 'scores'?"),
    ],
)
def test_a_wrong_setting_is_told_in_plain_words(cli, flag, complaint):
    assert complaint in cli("simulate", "wdbc", *flag, status=1)
