"""Every notebook runs, and the package is exactly its export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from notebook_tools import ALL, NBS, execute, is_stage, printed

from webvision_nb import load_crawl, score_crawl, train_model
from webvision_nb.core.notebooks import stale_exports

ROOT = NBS.parent


def test_export_is_in_sync(tmp_path):
    shutil.copytree(NBS, tmp_path / "nbs", ignore=shutil.ignore_patterns("runs", ".ipynb_checkpoints"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    fresh, committed = (
        {p.relative_to(root): p.read_text() for p in (root / "webvision_nb").rglob("*.py")} for root in (tmp_path, ROOT)
    )
    assert fresh == committed, "run `make export`"
    assert stale_exports() == []


def test_an_edited_notebook_is_stale_but_a_comment_is_not(tmp_path):
    text = (NBS / "04_finetune.ipynb").read_text()
    (tmp_path / "comment.ipynb").write_text(text.replace("EXPONENTS = (", "# a note\\nEXPONENTS = ("))
    (tmp_path / "code.ipynb").write_text(text.replace("EXPONENTS = (", "EXPONENTS = (0.5, "))
    assert stale_exports(tmp_path) == ["code.ipynb"]


def test_supporting_notebooks_run(tmp_path):
    """One kernel serves all, since starting torch forty times would take minutes. Names are wiped in between."""
    cells = []
    for path in ALL:
        if not is_stage(path):
            cells += [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"] + ["%reset -f"]
    joined = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    joined.metadata = nbformat.read(ALL[0], 4).metadata
    nbformat.write(joined, tmp_path / "all.ipynb")
    assert "Did you mean 'epochs'" in printed(execute(tmp_path / "all.ipynb", tmp_path))


def test_stored_outputs_are_present_and_hold_no_local_path():
    for path in ALL:
        outputs = [out for cell in nbformat.read(path, 4).cells for out in cell.get("outputs", [])]
        assert outputs or not is_stage(path), f"run `make notebooks` for {path.name}"
        text = json.dumps([out.get("text") or out.get("data", {}).get("text/plain") for out in outputs])
        assert not any(place in text for place in ("/tmp/", "/home/", "/root/", f"{ROOT}/")), path.name


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"epohcs": 5}, "Did you mean 'epochs'"),
        ({"epochs": "many"}, "epochs must be a whole number"),
        ({"model": "seresnxt"}, "Did you mean 'seresnext'"),
    ],
)
def test_mistakes_fail_before_any_work(tmp_path, parameters, message):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        execute(NBS / "03_train.ipynb", tmp_path, **parameters)
    assert not (tmp_path / "runs").exists()


def test_notebook_and_package_share_outputs_until_a_cell_is_edited(tiny_data, tmp_path):
    crawl = load_crawl(tiny_data, tmp_path / "run")
    scores = score_crawl(crawl, "tfidf,rank")
    train_model(crawl, "resnet", epochs=1, preset="demo", rows="53%", scores=scores)
    settings = {
        "data": str(tiny_data),
        "run_dir": "run",
        "model": "resnet",
        "epochs": 1,
        "preset": "demo",
        "rows": "53%",
    }
    assert "Training" not in printed(execute(NBS / "03_train.ipynb", tmp_path, **settings)).replace("Training:", "")
    edited = (NBS / "03_train.ipynb").read_text().replace("preset.jitter / 4", "preset.jitter / 2")
    (tmp_path / "edited.ipynb").write_text(edited)
    assert "Training resnet-53pct" in printed(execute(tmp_path / "edited.ipynb", tmp_path, **settings))
    assert len(list((tmp_path / "run/outputs").glob("model-*"))) == 2


def test_the_stages_that_the_command_does_not_run(tiny_data, tmp_path):
    common = {"data": str(tiny_data), "run_dir": "run", "preset": "demo", "epochs": 1}
    execute(NBS / "05_distill.ipynb", tmp_path, model="resnet", signals="probe", **common)
    assert (tmp_path / "run/models/resnet-distilled/model.safetensors").exists()
    execute(NBS / "08_tricks.ipynb", tmp_path, tricks="smoothing", train_rows=64, **common)
    assert pd.read_csv(tmp_path / "run/tricks.csv")["arm"].tolist() == ["baseline", "smoothing"]
    execute(NBS / "09_transfer.ipynb", tmp_path, backbones="smoothing", **common)
    assert pd.read_csv(tmp_path / "run/transfer.csv")[["top1", "map", "miou"]].notna().all(axis=None)
    execute(NBS / "10_clam.ipynb", tmp_path, rates=0.3, train_rows=64, **common)
    assert pd.read_csv(tmp_path / "run/clam.csv")["rate"].tolist() == [0, 0.3, 0.3, 0.3]
    execute(
        NBS / "12_benchmarks.ipynb",
        tmp_path,
        only="loader,text,crops,refit",
        images=64,
        rounds=1,
        model="resnet",
        **common,
    )
    speeds = pd.read_csv(tmp_path / "run/speed.csv")
    assert speeds["benchmark"].tolist() == ["loader", "text", "ten crops", "ten crops, lazy", "phase 3"]
    assert (speeds["ratio"] > 0).all()
