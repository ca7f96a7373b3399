import importlib
import re
from pathlib import Path

from doc_tables import BLOCK, PAGES, TABLES, filled
from notebook_tools import ALL

ROOT = Path(__file__).resolve().parent.parent


def test_the_readmes_example_runs(tiny_data, tmp_path, monkeypatch):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    # The same lines on a smaller crawl, with the demo's preset.
    exec(code.replace('"demo"', repr(str(tiny_data))).replace("(crawl)", '(crawl, preset="demo", epochs=1)'), names)
    assert len(names["answers"]) == 720 and names["result"].report.exists()


def test_every_function_in_the_map_of_claims_exists():
    found = re.findall(r"`([a-z_.]+)\.(\w+)`", (ROOT / "docs/reports.md").read_text())
    assert len(found) > 40
    assert [
        name for module, name in found if not hasattr(importlib.import_module(f"webvision_nb.{module}"), name)
    ] == []


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ALL]:
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|csv|png))", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_measured_table_is_that_of_its_csv():
    for page in PAGES:
        assert filled(page.read_text()) == page.read_text(), f"{page.name} is out of date: run `make tables`"
    assert {found[2] for page in PAGES for found in BLOCK.finditer(page.read_text())} == set(TABLES)


def test_the_readmes_figures_are_measured_ones():
    results = (ROOT / "README.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    for item in BLOCK.sub("", results).split("\n- ")[1:]:
        page = (ROOT / re.search(r"\((docs/\w+\.md)", item)[1]).read_text()
        measured = re.findall(r"\d+\.\d+", " ".join(found[0] for found in BLOCK.finditer(page)))
        for figure in re.findall(r"\d+\.\d+", item):
            assert figure in measured, f"The README's {figure} is in no table of the page that it links to"
