"""The report, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

from fedapp.federation.protocol import Verdict
from fedapp.learning.tasks.base import Tally
from fedapp.reports.comparison import JOIN, KEEP, SAME, UNCLEAR, Comparison
from tests.helpers import metrics_of, patients


def compare(differences):
    rows, squares = len(differences), float(differences @ differences)
    return Comparison.of(Verdict(Tally(rows), Tally(rows, 0, float(differences.sum())), squares))


@pytest.mark.parametrize(
    ("rows", "gain", "advice"),
    [(200, 0.1, JOIN), (200, -0.1, KEEP), (20, 0.05, UNCLEAR), (8, 1, UNCLEAR), (5000, 0, SAME)],
)
def test_advice_follows_the_interval(rows, gain, advice):
    assert compare(gain + np.resize([-0.3, 0.3], rows)).advice == advice


def test_the_interval_is_that_of_the_paired_t_test():
    differences = np.random.default_rng(0).normal(0.1, 0.4, 30)
    ours, expected = compare(differences), stats.ttest_1samp(differences, 0).confidence_interval()
    assert (ours.low, ours.high) == pytest.approx(tuple(expected))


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
        "--out",
        "a",
    )

    page = opened(browser, "a", width=420)

    accuracies = [f"{way['accuracy']:.1%}" for way in metrics_of("a")["test"].values()]
    assert all(accuracy in page.inner_text("#verdict") for accuracy in accuracies)
    assert page.locator("#verdict").bounding_box()["y"] < 300
    assert markup in page.inner_text("#sites")
    assert page.locator("script, img, h1 b").count() == 0
    assert page.locator("figure svg").count() == 4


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
    assert page.evaluate("document.documentElement.scrollHeight") < 4000
