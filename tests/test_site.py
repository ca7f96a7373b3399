"""The parts of the site, and of the stored outputs, that need no Quarto."""

import make_site
import nbformat
import pytest
import yaml
from nbformat.v4 import new_output
from notebook_tools import ALL, worth_keeping

import webvision_nb


def test_without_quarto_it_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="conda-forge quarto"):
        make_site.main()


def test_the_project_holds_every_page_and_public_name(tmp_path):
    make_site.gather(tmp_path)
    sidebar = str(yaml.safe_load((tmp_path / "_quarto.yml").read_text())["website"]["sidebar"])
    for page in [*tmp_path.rglob("*.md"), *tmp_path.rglob("*.ipynb")]:
        assert f"'{page.relative_to(tmp_path).as_posix()}'" in sidebar
    assert not any("#| export" in path.read_text() for path in tmp_path.glob("nbs/02_filter/*.ipynb"))
    reference = (tmp_path / "docs/api.md").read_text()
    assert all(f"\n## {name}\n" in reference for name in webvision_nb.__all__)
    assert "- `wrong_share`: " in reference and "def score_crawl(\n    crawl: Crawl,\n" in reference


def test_broken_links_are_found(tmp_path):
    links = ["b.html", "b.html#here", "#top", "https://example.org/x", "b.html#gone", "c.html"]
    (tmp_path / "a.html").write_text('<p id="top">' + "".join(f'<a href="{link}">a</a>' for link in links))
    (tmp_path / "b.html").write_text('<h2 id="here"></h2><img src="lost.png">')
    assert sorted(make_site.broken_links(tmp_path)) == ["a.html: b.html#gone", "a.html: c.html", "b.html: lost.png"]


def test_progress_lines_and_warnings_are_not_stored():
    outputs = [
        new_output("stream", name="stdout", text="Preset demo.\nTraining resnet on 1,500 rows, preset demo.\n"),
        new_output("stream", name="stderr", text="TqdmWarning: IProgress not found\n"),
        new_output("display_data", data={"application/vnd.jupyter.widget-view+json": {}}),
        new_output("stream", name="stdout", text="Detection on the backbone cosine.\n"),
        new_output("stream", name="stdout", text="Training takes a while.\n"),
    ]
    assert [out.text for out in worth_keeping(outputs)] == ["Preset demo.\nTraining takes a while.\n"]


def test_the_stored_outputs_are_those_worth_keeping():
    for path in ALL:
        for cell in nbformat.read(path, 4).cells:
            outputs = cell.get("outputs", [])
            assert worth_keeping(outputs) == outputs, f"run `make notebooks` for {path.name}"
