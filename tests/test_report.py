"""The report, in a real browser."""

import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from fedapp.federation.protocol import Verdict
from fedapp.federation.sums import pair
from fedapp.learning.tasks.base import Tally
from fedapp.runs.comparison import BETTER, SAME, UNCLEAR, WORSE, Advice, Comparison, advice
from tests.helpers import TASKS, flags, metrics_of, patients, with_outcomes


def verdict(**losses):
    tallies = {way: Tally(len(own), 0, float(own.sum())) for way, own in losses.items()}
    pairs = combinations(losses, 2)
    return Verdict(tallies, {pair(a, b): np.square(losses[a] - losses[b]).sum() for a, b in pairs})


def compare(differences):
    both = verdict(federated=0 * differences, alone=differences)
    return Comparison.of(both, "federated", "alone")


def noisy(rows, gain):
    return gain + np.resize([-0.3, 0.3], rows)


@pytest.mark.parametrize(
    ("rows", "gain", "outcome"),
    [(200, 0.1, BETTER), (200, -0.1, WORSE), (20, 0.05, UNCLEAR), (8, 1, UNCLEAR), (5000, 0, SAME)],
)
def test_the_outcome_follows_the_interval(rows, gain, outcome):
    assert compare(noisy(rows, gain)).outcome == outcome


def test_the_interval_is_that_of_the_paired_t_test():
    differences = np.random.default_rng(0).normal(0.1, 0.4, 30)
    ours, expected = compare(differences), stats.ttest_1samp(differences, 0).confidence_interval()
    assert (ours.gain.low, ours.gain.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("own_gain", "overall_gain", "expected"),
    [
        (0.3, -0.1, Advice("adapted", True)),
        (-0.3, 0.1, Advice("alone", True)),
        (-0.01, 0.1, Advice("adapted", False)),
        (0.01, -0.1, Advice("alone", False)),
    ],
)
def test_a_sites_own_rows_decide_its_advice_where_they_can(own_gain, overall_gain, expected):
    own, overall = (
        verdict(federated=noisy(rows, 0.01), adapted=np.zeros(rows), alone=noisy(rows, gain))
        for rows, gain in ((40, own_gain), (400, overall_gain))
    )
    assert advice(own, overall, "adapted") == expected


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def opened(browser, folder, width=1100):
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := (Path(folder).absolute() / "report.html").as_uri())
    assert requests == [url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_the_report_opens_with_the_verdict_and_keeps_text_as_text(cli, browser):
    markup = "<script>document.title='x'</script><img src=x>"
    table = patients(600).replace({"ill": markup}).assign(site=np.tile([markup, "b", "c"], 200))
    table.rename(columns={"outcome": "<b>outcome"}).to_csv("all.csv", index=False)
    cli(
        "simulate",
        "all.csv",
        "--label",
        "<b>outcome",
        "--site-column",
        "site",
        "--cycles",
        10,
        "--boosting",
        *("--positive", markup, "--by", "ward,site"),
        "--out",
        "a",
    )

    page = opened(browser, "a", width=420)

    results, shown = metrics_of("a"), page.inner_text("#verdict")
    assert "{:.3f} to {:.3f}".format(*results["intervals"]["federated"]["auc"]) in shown
    assert f"are “{markup}”" in shown
    assert all(f"{way['loss']:.3f}" in page.inner_text("body") for way in results["test"].values())
    assert page.locator("#verdict").bounding_box()["y"] < 300
    assert markup in page.inner_text("#sites")
    assert page.locator("script, img, h1 b").count() == 0
    assert page.locator("figure svg").count() == 6


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_the_report_stays_readable_with_128_sites_and_100_classes(cli, browser):
    patients(4000).assign(outcome=np.arange(4000) % 100).to_csv("all.csv", index=False)
    cli(
        "simulate",
        "all.csv",
        "--label",
        "outcome",
        "--clients",
        128,
        "--cycles",
        2,
        "--no-blend",
        "--out",
        "a",
    )

    page = opened(browser, "a")

    assert page.locator("#sites tbody tr").count() == page.locator("#mix tr").count() == 128
    assert page.locator("#confusion").bounding_box()["height"] < 600
    assert page.evaluate("document.documentElement.scrollHeight") < 5000


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
@pytest.mark.parametrize("task", TASKS)
def test_a_study_of_60_sites_fits_its_verdict_on_the_first_screen(cli, browser, task):
    table = with_outcomes(patients(3600)).assign(site=np.arange(3600) % 60)
    table.loc[table.site % 7 == 0, "cost"] *= 100
    for column, step in (("weight", 2), ("ward", 3), ("admitted", 5)):
        table.loc[table.site % step == 1, column] = None
    table.to_csv("all.csv", index=False)
    design = {"site-column": "site", "hold-out": ",".join(map(str, range(45))), "by": "smoker"}
    cli("simulate", "all.csv", *flags(TASKS[task] | design), "--hidden", "none", "--out", "a")

    page = opened(browser, "a", width=1280)

    box = page.locator("#verdict").bounding_box()
    assert box["y"] + box["height"] < 720
    assert 2 <= page.locator("#findings li").count() <= 6
    assert "45 sites, in order" in page.inner_text("#held-out")
    assert metrics_of("a")["date"] in page.inner_text("body")
    flow = page.inner_text("#flow").replace(",", "").split("\n")
    assert {"rows\t900\t2700", "for training\t720\t0", "for testing\t180\t2700"} <= set(flow)
    trained = table[table.site >= 45]
    cells = page.locator("#cohort tr", has_text="weight").locator("td").all_inner_texts()
    assert float(cells[0].split()[0]) == pytest.approx(trained.weight.mean(), abs=1)
    assert float(cells[1][:-1]) == pytest.approx(100 * trained.weight.isna().mean(), abs=3)
