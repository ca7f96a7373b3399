"""The review page and report.html, in a real browser."""

import json
import re
import shutil
from contextlib import ExitStack

import pandas as pd
import pytest
from conftest import QUICK, write_crawl
from playwright.sync_api import expect, sync_playwright

from webvision_nb import load_crawl, run_recipe, score_crawl
from webvision_nb.filter.overrules import adopt_overrules, current_overrules
from webvision_nb.review import report
from webvision_nb.review.page import render
from webvision_nb.review.review import review_run
from webvision_nb.review.session import Review, open_run, stored_scores

NASTY = '=1+1 "</script><img src=x onerror=document.title=1>'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def finished(tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    table = pd.read_csv(tiny_data / "train.csv")[:300].replace({"label": {"bag": NASTY}}).assign(title="1 < 2 & $x$")
    table.loc[0, "image"] = "<b>gone</b>.png"
    table.loc[5, "title"] = "a needle"
    twice = table[1:2].assign(label="coat" if table["label"][1] != "coat" else "dress", title="twice")
    crawl = load_crawl(pd.concat([table, twice]), folder, root=tiny_data)
    run_recipe(crawl, "resnet", epochs=3, batch_size=16, signals="probe", **QUICK)
    # So short a training is sure of nothing, and the tests need a relabelled row.
    [recipe], scores = folder.glob("outputs/recipe-*"), stored_scores(folder)
    row = scores.query("keep and label == 'sandal'").index[-1]
    scores.loc[row, ["keep", "relabel", "score", "suggested_label"]] = [False, True, 0.0, "dress"]
    scores.to_parquet(folder / "scores.parquet")
    report.write_report(crawl, scores, "webvision run", recipe)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens tabs of one browser, and fails on any error, or any request for something that is not ours."""
    context, problems = browser.new_context(), []
    ours = ("file:", "data:", "blob:", "http://127.0.0.1:")
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda message: "Failed to load" in message.text or problems.append(message.text))
    context.on("request", lambda request: request.url.startswith(ours) or problems.append(request.url))

    def visit(url):
        page = context.new_page()
        page.goto(url)
        return settled(page)

    yield visit
    context.close()
    assert problems == []


@pytest.fixture(params=["server", "file"])
def address(request, run):
    with ExitStack() as stack:
        yield (run / "report.html").as_uri() if request.param == "file" else stack.enter_context(review_run(run)).url


def settled(page):
    page.evaluate("(async () => { await turns; await source.queue; await turns; })()")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return settled(page)


def click(page, selector):
    page.click(selector)
    return settled(page)


def states(page, count):
    return page.locator("#cards .state").all_inner_texts()[:count]


def save(page, run):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(run.parent / "saved.csv")
    adopt_overrules(open_run(run), run.parent / "saved.csv")


def on_disk(page, run):
    """The run's decisions by image, once the page's have reached it."""
    if page.url.startswith("file:"):
        save(page, run)
    found = current_overrules(open_run(run))
    return dict(zip(found["image"], (found["decision"] + " " + found["new_label"]).str.strip(), strict=True))


def images(page):
    return page.locator("#cards .card").evaluate_all("cards => cards.map(card => card.dataset.image)")


def test_text_stays_text(address, visit, run):
    page = visit(address)
    assert "the noisiest class" in page.inner_text("#summary") and "resnet" not in page.inner_text("header")
    assert "wrong labels, which make the model look worse" in page.inner_text("#summary")
    assert "1 < 2 & $x$" in page.inner_text("#cards")
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode())).then(all => all.length)") > 60
    assert NASTY in click(page, "[data-tab=classes]").inner_text("#classes")
    assert "<b>gone</b>.png" in click(page, "[data-tab=details]").inner_text("#rejected")
    click(page, "[data-tab=pictures]").select_option("#label", "sandal")
    settled(page).keyboard.press("r")
    page.keyboard.type("ONERROR")
    assert list(on_disk(press(page, "Enter"), run).values()) == [f"relabel {NASTY}"]
    assert "\"'=1+1" in (run / "overrules.csv").read_text() and page.title().endswith("table")


def test_one_key_a_decision_and_they_survive_a_reload(address, visit, run):
    page = visit(address)
    first = images(page)
    press(page, "k", "d", "s", "d", "z")
    page.wait_for_url(re.compile("at=3"))
    page.reload()
    assert states(settled(page), 2) == ["You kept it", "You dropped it"] and "You" not in states(page, 4)[3]
    press(page, "k")
    assert on_disk(page, run) == dict(zip(first, ["keep", "drop", "unsure", "keep"], strict=False))


def test_a_range_is_decided_and_undone_at_once(address, visit, run):
    page = press(visit(address), "k", "ArrowLeft")
    page.locator("#cards .heading").nth(4).click(modifiers=["Shift"])
    assert states(press(page, "d"), 6).count("You dropped it") == 5
    assert states(press(page, "z"), 5)[0] == "You kept it" and len(on_disk(page, run)) == 1
    click(page, "#piles >> text=Kept")
    total = int(page.inner_text("#range").split()[-1])
    assert total > 60 and len(on_disk(press(page, "Control+a", "d"), run)) >= total - 5  # a few images have two rows


def test_the_card_says_what_will_happen(address, visit, run):
    page = click(visit(address), "#piles >> text=Relabelled")
    heading = page.locator("#cards b").first
    label, suggested = heading.inner_text().split(" → ")
    press(page, "k")
    expect(heading).to_have_text(label)
    press(page, "ArrowLeft", "a")
    expect(heading).to_have_text(f"{label} → {suggested}")
    press(page, "ArrowLeft")
    page.keyboard.press("r")
    page.keyboard.type("no such thing\n")
    expect(page.locator("#picker")).to_contain_text("There is no such class")
    assert list(on_disk(press(page, "Escape"), run).values()) == [f"relabel {suggested}"]


def test_a_picture_under_two_labels_says_so(address, visit):
    page = visit(address)
    page.fill("#search", "TWICE")
    [image] = images(press(page, "Enter"))
    page.fill("#search", image)
    press(page, "Enter", "k", "k", "d")
    expect(page.locator("#cards .also")).to_contain_text("Still in the data as")
    assert states(click(page, "text=Drop there too"), 2) == ["You dropped it"] * 2
    assert page.locator("#cards .also").count() == 0


def test_two_tabs_keep_each_others_decisions(address, visit, run):
    one, two = visit(address), visit(address)
    press(one, "k")
    press(two, "ArrowRight", "d")
    expect(two.locator("#cards .state").first).to_have_text("You kept it")
    one.bring_to_front()
    expect(one.locator("#cards .state").nth(1)).to_have_text("You dropped it")
    assert sorted(on_disk(one, run).values()) == ["drop", "keep"]


def test_copies_mistakes_and_the_enlarged_picture(address, visit):
    page = click(visit(address), "#piles >> text=Copies")
    assert page.locator("#cards .card:has-text('a copy of another picture')").first.locator("img").count() == 2
    click(page, "#cards .pictures")
    assert page.locator("#viewer img").first.bounding_box()["height"] > 300
    assert "You dropped it" in press(page, "d", "ArrowLeft").inner_text("#viewer")
    click(press(page, "Escape"), "[data-tab=mistakes]")
    cell = page.locator("#matrix button[style*='226']").first
    count, label, predicted = int(cell.inner_text()), *map(cell.get_attribute, ("data-label", "data-predicted"))
    cell.click()
    expect(page.locator("#cards .card")).to_have_count(count)
    assert all(label in text and f"says {predicted}" in text for text in page.locator("#cards .card").all_inner_texts())


def test_merging_classes(address, visit, run):
    page = click(visit(address), "[data-tab=classes]")
    page.select_option("#mergeFrom", "sandal")
    page.select_option("#mergeInto", "sneaker")
    click(page, "#merging button").reload()
    assert "sandal is merged into sneaker" in settled(page).inner_text("#merges")
    assert "sandal" not in page.inner_text("#label") and on_disk(page, run) == {}
    assert ",sandal,merge,sneaker" in (run / "overrules.csv").read_text()


def test_nothing_overflows_a_phone(address, visit):
    page = visit(address)
    page.set_viewport_size({"width": 360, "height": 700})
    for tab in page.locator("nav button:visible").all():
        tab.click()
        assert settled(page).evaluate("document.documentElement.scrollWidth") <= 360, tab.inner_text()


def test_a_second_sitting_with_a_new_report(run, visit):
    crawl = open_run(run)

    def report_again():
        Review(run).learn()
        return visit(report.write_report(crawl, stored_scores(run), "").as_uri())

    page = press(report_again(), "k", "d", "d")
    first = images(page)[:3]
    save(page, run)
    assert "not yet in the run" in page.inner_text("#status")  # for all the page knows, the download was refused
    page = click(report_again(), "#piles >> text=Decided")
    assert images(page) == first and page.inner_text("#status") == "" and page.is_hidden("[data-tab=mistakes]")
    # Changed elsewhere since this report was written, and so not to be reverted by its file.
    Review(run).decide([(int(page.locator("#cards .card").nth(1).get_attribute("data-row")), "keep", "")])
    assert on_disk(press(page, "c"), run) == {first[1]: "keep", first[2]: "drop"}


def test_answering_learning_and_look_alikes(run, visit):
    with review_run(run) as server:
        page = click(visit(server.url), "[data-tab=questions]")
        asked = page.locator("#cards .card").evaluate_all("cards => cards.map(card => card.dataset.row)")
        assert "20 of 20 answered" in press(page, *"k" * 20).inner_text("#status")
        assert re.search(r"[1-9]\d* more are kept", press(page, "l").inner_text("#message"))
        assert "0 of 20 answered" in page.inner_text("#status") and not page.locator(f"[data-row='{asked[0]}']").count()
        image = images(page)[0]
        assert images(settled(press(page, "f")))[0] == image and page.is_visible("#alike")
    assert (
        "Not saved" in settled(press(page, "d", "ArrowLeft", "k")).inner_text("#message")
        and "You" not in states(page, 1)[0]
    )
    with review_run(run) as server:
        assert "20 decisions" in visit(server.url).inner_text("#status")


def test_a_hundred_classes_and_a_gallery_past_its_limit(visit, tmp_path, monkeypatch):
    write_crawl(tmp_path / "data", [f"class {n % 100}" for n in range(300)])
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    monkeypatch.setattr(report, "GALLERY_SIZES", {"kept": 100, "mistakes": 0})
    page = visit(report.write_report(crawl, score_crawl(crawl, "probe", **QUICK), "").as_uri())
    assert "100 of the 300 training rows" in page.inner_text("#sample")
    labels = page.locator("#cards b").all_inner_texts()
    labels += press(page, *"k" * 61).locator("#cards b").all_inner_texts()
    assert len(set(labels)) == 100 and "61 changes" in page.inner_text("#status")
    page.keyboard.press("r")
    page.keyboard.type("class 7\n")
    assert "You relabelled it class 7" in states(settled(page), 2)


def test_long_tables_are_paged_searched_and_sorted_as_numbers(finished, visit, tmp_path):
    data = json.loads(re.search('id="data">(.*?)</script>', (finished / "report.html").read_text())[1])
    data["tables"]["classes"]["rows"] = [[f"class {n}", n, 0.1, 1, 1, 5, 0, 0] for n in range(5000)]
    rows = [["a", 0.09], ["b", -0.1], ["c", None], ["d", 0.12], ["e", -0.02]]
    data["model"]["tables"]["accuracy"] = {"columns": ["name", "gain"], "rows": rows, "formats": {"gain": "points"}}
    (tmp_path / "big.html").write_text(render(data))
    page = click(visit((tmp_path / "big.html").as_uri()), "[data-tab=classes]")
    rows = page.locator("#classes tr")
    assert rows.count() == 16
    page.locator("#classes").get_by_role("button", name="rows", exact=True).click()
    assert rows.nth(1).inner_text().startswith("class 4999")
    page.fill("#classes input", "Class 1234")
    assert rows.count() == 2
    click(click(page, "[data-tab=details]"), "#accuracy >> text=gain")
    assert page.locator("#accuracy td:nth-child(2)").all_inner_texts() == ["+12.0", "+9.0", "-2.0", "-10.0", ""]


def test_a_run_from_before_predictions_were_stored_opens(run, visit):
    [tested], [tried] = run.glob("outputs/recipe-*/tested.parquet"), run.glob("outputs/recipe-*/candidates.parquet")
    pd.read_parquet(tested).drop(columns="predicted").to_parquet(tested)
    pd.read_parquet(tried).assign(megabytes=12.34, per_second=float("nan")).to_parquet(tried)
    with review_run(run) as server:
        page = click(visit(server.url), "[data-tab=mistakes]")
        assert "says another class" in page.inner_text("#cards") and not page.locator("#matrix table").count()
        table = click(page, "[data-tab=details]").inner_text("#accuracy")
        assert "12.3" in table and "a second" not in table
