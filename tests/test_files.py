"""Files as sites really export them give the model of the clean file."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedapp
from fedapp.errors import FedappError
from fedapp.federation.site.data import read_table
from fedapp.settings import Reading
from fedapp.tables import limits
from tests.helpers import patients, run

CLEAN = patients(200).assign(visits=lambda table: table.age * 37, grade=lambda t: t.age % 3)
TEXT = CLEAN.to_csv(index=False)


def csv(frame=CLEAN, **options):
    return lambda path: frame.to_csv(path, index=False, **options)


def text(content):
    return lambda path: path.write_text(content, encoding="utf-8", newline="")


def spelt(spelling, **options):
    columns = {name: CLEAN[name].map(spelling) for name in ("cost", "visits")}
    return csv(CLEAN.assign(**columns), **options)


def recased(case):
    cells = {
        name: CLEAN[name].map(case, na_action="ignore") for name in ("ward", "smoker", "outcome")
    }
    return CLEAN.assign(**cells).rename(columns=case)


def titled_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Export of patients"]]).to_excel(book, header=False, index=False)
        CLEAN.to_excel(book, startrow=3, startcol=1, index=False)


GERMAN = str.maketrans(",.", ".,")
HEADER, BODY = TEXT.split("\n", 1)
FORMS = {
    "tabs.tsv": csv(sep="\t"),
    "pipes.txt": csv(sep="|"),
    "packed.csv.gz": csv(),
    "packed.tsv.bz2": csv(sep="\t"),
    "packed.csv.xz": csv(),
    "packed.csv.zip": csv(),
    "book.xlsx": lambda path: CLEAN.to_excel(path, index=False),
    "titled.xlsx": titled_workbook,
    "typed.parquet": lambda path: CLEAN.astype({"ward": "category"}).to_parquet(path),
    "decimal-commas.csv": csv(sep=";", decimal=","),
    "thousands.csv": spelt("{:,}".format),
    "thousands-points.csv": spelt(lambda n: f"{n:,}".translate(GERMAN), sep=";", decimal=","),
    "thousands-spaces.csv": spelt(lambda n: f"{n:,}".replace(",", "\N{NO-BREAK SPACE}")),
    "currency.csv": spelt("${:,.2f}".format),
    "units.csv": spelt("{} mg/dl".format),
    "bom.csv": csv(encoding="utf-8-sig"),
    "utf-16.txt": csv(encoding="utf-16", sep="\t"),
    "windows.csv": csv(encoding="cp1252"),
    "crlf.csv": csv(lineterminator="\r\n"),
    "quoted.csv": csv(quoting=1),
    "titles.csv": text("Export of patients\nMarch, final\n\n" + TEXT),
    "padded-titles.csv": text("Export of patients,,,,,,,,\n,,,,,,,,\n" + TEXT),
    "empty-rows.csv": text(f"{HEADER}\n\n,,,,,,,,\n{BODY}\n  \n,,,,,,,,\n"),
    "padded.csv": text(TEXT.replace(",", " , ")),
    "trailing-comma.csv": text(TEXT.replace("\n", ",\n")),
    "row-numbers.csv": CLEAN.to_csv,
    "order.csv": csv(CLEAN.iloc[:, ::-1]),
    "upper.csv": csv(recased(str.upper)),
    "title-case.csv": csv(recased(str.title)),
    "full-stops.csv": csv(
        CLEAN.assign(outcome=CLEAN.outcome.mask(CLEAN.age < 30, CLEAN.outcome + "."))
    ),
    "one-point-zero.csv": csv(CLEAN.astype({"age": float, "grade": float})),
    **{
        f"missing-{index}.csv": csv(na_rep=spelling)
        for index, spelling in enumerate(
            ["NA", "N/A", "n/a", "NaN", "NULL", "?", "-", "#N/A", "None", " "]
        )
    },
    **{
        f"dates-{index}.csv": csv(date_format=form)
        for index, form in enumerate(
            [
                "%d.%m.%Y",
                "%d/%m/%Y",
                "%m/%d/%Y",
                "%m/%d/%y",
                "%Y/%m/%d",
                "%d-%b-%Y",
                "%B %d, %Y",
                "%Y-%m-%dT%H:%M:%SZ",
                "%d/%m/%Y %H:%M",
            ]
        )
    },
}


def weights(path, **settings):
    finished = run(
        data=[path], label="outcome", categorical="grade", cycles=2, clients=2, **settings
    )
    assert len(finished.schema.kinds) == 8
    return finished.weights.tobytes()


@pytest.fixture(scope="module")
def clean_weights(tmp_path_factory):
    csv()(path := tmp_path_factory.mktemp("clean") / "clean.csv")
    return weights(path)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_model(tmp_path, clean_weights, name):
    FORMS[name](tmp_path / name)
    assert weights(tmp_path / name) == clean_weights


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (csv(header=False), {"column_names": list(CLEAN)}),
        (csv(CLEAN.rename(columns={"age": "Alter"})), {"rename": "alter=age"}),
        (
            csv(CLEAN.replace({"smoker": {"yes": 1, "no": 0}})),
            {"recode": "smoker:1=yes,smoker:0=no"},
        ),
        (csv(CLEAN.fillna({"weight": -99})), {"missing": "-99"}),
        (
            csv(CLEAN.astype({"weight": object}).fillna({"weight": "refused"})),
            {"numeric": "weight"},
        ),
        (csv(CLEAN.assign(extra=CLEAN.age)), {"drop": "extra"}),
    ],
)
def test_settings_mend_the_rest(tmp_path, clean_weights, write, settings):
    write(tmp_path / "site.csv")
    assert weights(tmp_path / "site.csv", **settings) == clean_weights


def read(tmp_path, content, **reading):
    (tmp_path / "t.csv").write_text(content, encoding="utf-8")
    return read_table(tmp_path / "t.csv", Reading(label="y", **reading))


@pytest.mark.parametrize(
    ("cells", "reading", "expected"),
    [
        ("1,234 2,5", {}, [1.234, 2.5]),
        ("1,234 1,000,000", {}, [1234, 1e6]),
        ("1,234 2.5", {}, [1234, 2.5]),
        ("1.234 2,5", {}, [1234, 2.5]),
        ("0,125 1,234", {}, [0.125, 1.234]),
        ("1,234 12", {"decimal": "comma"}, [1.234, 12]),
        ("1,234 12", {"decimal": "point"}, [1234, 12]),
        ("1.234 12", {"decimal": "comma"}, [1234, 12]),
        ("15/03/68 15/03/05", {}, [-657, 12857]),
        ("15-Mar-45", {}, [-9058]),
        ("72kg 80.5kg", {"numeric": ("x",)}, [72, 80.5]),
        ("1e3 None inf", {}, [1000, np.nan, np.nan]),
        ("01/02/1970 13/01/1970", {}, [31, 12]),
        ("01/02/1970 01/13/1970", {}, [1, 12]),
        ("01/02/1970 01/03/1970", {"date_order": "day-first"}, [31, 59]),
    ],
)
def test_the_rest_of_a_column_or_a_setting_decides(tmp_path, cells, reading, expected):
    table = read(tmp_path, "x;y\n" + "".join(f"{cell};a\n" for cell in cells.split()), **reading)
    np.testing.assert_array_equal(table.numbers[0], expected)


def test_none_is_a_category_among_words_and_missing_beside_yes_and_no(tmp_path):
    table = read(tmp_path, "pain,flag,y\nNone,None,a\nmild,yes,a\nsevere,no,b\n,no,b\n")
    assert list(table.texts["pain"].categories) == ["mild", "None", "severe"]
    assert list(table.texts["flag"].categories) == ["no", "yes"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1,234;a\n12;b\n", "such as 1,234.*--decimal"),
        ("x;y\n1.234;a\n12;b\n", "such as 1.234.*--decimal"),
        ("x,y\n01/02/2024,a\n03/04/2024,b\n", "01/02/2024.*--date-order"),
        ("x,y\n13/02/2024,a\n03/14/2024,b\n", "day first and with the month first"),
        ("x,y\n2024-02-30,a\n2024-02-01,b\n", "should hold dates, but has '2024-02-30'"),
        ("x,y\n" + "".join(f"{n},a\n" for n in range(40)) + "<5,b\n", "has '<5'.*--numeric"),
        ("x,y\n1,a\n2,b,c\n3,a\n", "Line 3 .* has 3 cells"),
        ('x,z,y\n1,"bad knee,a\n2,fine,b\n3,pipe 5",a\n', "quotation mark before 'bad knee"),
        ("x,Y,y\n1,2,a\n", "several columns called 'y'"),
        ("1,2,3\n4,5,6\n", "--column-names"),
        ("x,y\n", "no rows"),
        ("", "is empty"),
        ("x,y\n1,\n2,\n", "empty in every row"),
    ],
)
def test_what_cannot_be_known_gets_a_message(tmp_path, content, message):
    with pytest.raises(FedappError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text(TEXT)
    with pytest.raises(FedappError, match=f"{name} cannot be read"):
        read_table(tmp_path / name, Reading(label="outcome"))


@pytest.mark.parametrize("line", [b"1,a\n", b"1" * 4000 + b",a\n", b"1"], ids=len)
@pytest.mark.slow
def test_a_file_that_unpacks_past_a_limit_is_refused_in_little_memory(tmp_path, line):
    packed = gzip.compress(line * ((1 << 24) // len(line)))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"x,y\n") + packed * 512)
    tracemalloc.start()
    with pytest.raises(FedappError, match="the limit"):
        read_table(tmp_path / "a.csv.gz", Reading(label="y"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


@pytest.mark.parametrize(("cell", "is_read"), [("B900000", True), ("BZ1048576", False)])
@pytest.mark.slow
def test_a_stray_cell_does_not_fill_the_memory(tmp_path, cell, is_read):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        CLEAN.to_excel(book, index=False)
        book.sheets["Sheet1"][cell] = 1
    if is_read:
        assert read_table(path, Reading(label="outcome")).rows == len(CLEAN)
    else:
        with pytest.raises(FedappError, match="row 1048576 and column BZ"):
            read_table(path, Reading(label="outcome"))


@pytest.mark.parametrize("what", limits.LIMITS)
def test_limits_are_enforced(tmp_path, monkeypatch, what):
    monkeypatch.setattr("fedapp.tables.reading.delimited.BLOCK_BYTES", 10)
    monkeypatch.setitem(limits.LIMITS, what, 1)
    csv()(tmp_path / "a.csv")
    with pytest.raises(FedappError, match=f"more than 1 {what}"):
        run(data=[tmp_path / "a.csv"], label="outcome")


WORDS = ["Zürich", "São Paulo", 'the "big" one', "a,b", "c;d", "two\nlines", "€-zone", "plain"]


@given(
    st.integers(0, 2**16),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), (",", ",")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "NA", "?"]),
)
def test_random_tables_are_read_back(tmp_path_factory, seed, marks, encoding, ending, missing):
    rng = np.random.default_rng(seed)
    rows = rng.integers(10, 80)
    numbers = rng.normal(size=(rng.integers(1, 5), rows)) * 10.0 ** rng.integers(-6, 9)
    numbers[:, 1:][rng.random((len(numbers), rows - 1)) < 0.2] = np.nan
    texts = {f"t{i}": rng.choice(WORDS, rows) for i in range(rng.integers(0, 3))}
    frame = pd.DataFrame(numbers.T).add_prefix("n").assign(**texts, y=rng.choice(WORDS[:2], rows))
    path = tmp_path_factory.mktemp("random") / "table.csv"
    frame[rng.permutation(frame.columns)].to_csv(
        path,
        index=False,
        sep=marks[0],
        decimal=marks[1],
        encoding=encoding,
        lineterminator=ending,
        na_rep=missing,
    )

    table = read_table(path, Reading(label="y"))

    np.testing.assert_array_equal(table.numbers, numbers)
    assert {name: list(column) for name, column in table.texts.items()} == {
        k: list(v) for k, v in texts.items()
    }
    assert list(table.labels) == list(frame.y)


def test_a_minus_beside_a_plus_is_a_value(cli):
    table = patients(200).assign(rh=np.tile(["+", "-", "-", None], 50))
    table.assign(outcome=table.rh.fillna("++")).to_csv("all.csv", index=False)
    cli(
        "simulate",
        "all.csv",
        "--label",
        "outcome",
        "--missing",
        "-99,-999",
        "--cycles",
        30,
        "--no-blend",
        "--out",
        "a",
    )
    model = fedapp.load("a")
    assert model.classes == ["+", "++", "-"]
    assert [model.predict(table[row : row + 1])[0] for row in (1, 3)] == ["-", "++"]
