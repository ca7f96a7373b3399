"""report.html, in a real browser."""

import json
import re
import shutil

import pandas as pd
import pytest
from conftest import QUICK
from playwright.sync_api import sync_playwright

from webvision_nb import load_crawl, run_recipe
from webvision_nb.filter.overrules import read_overrules
from webvision_nb.review.page import render

NASTY = '=1+1 "</script><img src=x onerror=document.title=1>'


@pytest.fixture(scope="module")
def reported(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    table = pd.read_csv(tiny_data / "train.csv")[:300].replace({"label": {"bag": NASTY}}).assign(title="1 < 2 & $x$")
    table.loc[0, "image"] = "<b>gone</b>.png"
    crawl = load_crawl(table, folder, root=tiny_data)
    return crawl, run_recipe(crawl, "resnet", epochs=3, batch_size=16, signals="probe", **QUICK)


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page
        assert problems == []


def test_text_stays_text_and_decisions_come_back(reported, page, tmp_path):
    crawl, result = reported
    page.goto(result.report.as_uri())
    assert NASTY in page.inner_text("#classes") and "<b>gone</b>.png" in page.inner_text("#rejected")
    assert "wrong labels make the model look worse" in page.inner_text("#facts") and page.title() == "Report on table"
    page.get_by_role("button", name="Duplicates").click()
    cards = page.locator(".card")
    assert "1 < 2 & $x$" in cards.first.inner_text()
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)") > 4
    cards.nth(0).get_by_text("Keep").click()
    cards.nth(1).get_by_text("Drop").dblclick()  # and so undone
    cards.nth(2).locator("input").fill(NASTY.upper())
    cards.nth(2).locator("input").blur()
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "overrules.csv")
    assert "\"'=1+1" in (tmp_path / "overrules.csv").read_text()
    found = read_overrules(crawl, tmp_path / "overrules.csv").set_index("image")[["decision", "new_label"]]
    images = [cards.nth(number).get_attribute("title") for number in (0, 2)]
    assert len(found) == 2 and found.loc[images].to_numpy().tolist() == [["keep", ""], ["relabel", NASTY]]


def test_five_thousand_classes_are_paged_searched_and_sorted(reported, page, tmp_path):
    data = json.loads(re.search('id="data">(.*?)</script>', reported[1].report.read_text())[1])
    data["tables"]["classes"]["rows"] = [[f"class {n}", n, 0.1, 1, 1, 5, 0.5] for n in range(5000)]
    (tmp_path / "big.html").write_text(render(data))
    page.goto((tmp_path / "big.html").as_uri())
    rows = page.locator("#classes tr")
    assert rows.count() == 16
    page.locator("#classes").get_by_role("button", name="rows", exact=True).click()
    assert rows.nth(1).inner_text().startswith("class 4999")
    page.fill("#classes input", "Class 1234")
    assert rows.count() == 2
