"""Kills, full disks, rival runs and changed data."""

import errno
import os
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pytest
import torch
from conftest import QUICK, picture, write_crawl

from webvision_nb import UserError, load_crawl, train_model
from webvision_nb.core.notebooks import notebook_folder
from webvision_nb.core.store import Run, write_json

# Each attempt is a fork of one process, so that torch is imported only once.
DRIVER = """
import os, random, signal, sys, time
import torch
torch.set_num_threads(1)
import torch._dynamo, webvision_nb as wv
import webvision_nb.ensemble.ensemble, webvision_nb.train.finetune, webvision_nb.data.data
from webvision_nb.core import cache, loop
from webvision_nb.filter.glosses import wordnet
wordnet()
loop.CHECKPOINT_SECONDS = cache.SHARD_SECONDS = 0.1

def start(run):
    if child := os.fork():
        return child
    os.setsid()
    crawl = wv.load_crawl(sys.argv[1], run)
    wv.score_crawl(crawl, "tfidf,probe", preset="demo")
    model = wv.train_model(crawl, "resnet", rows="keep", sampling="sqrt", preset="small", epochs=2, name="m")
    wv.make_ensemble(crawl, [model, wv.refit_classifier(crawl, model, name="n")], name="e", views="mirror")
    sys.stdout.flush()
    os._exit(0)

began = time.monotonic()
assert os.waitpid(start("whole"), 0)[1] == 0
whole, rng = time.monotonic() - began, random.Random(0)
for attempt in range(40):
    child = start("killed")
    time.sleep(rng.uniform(0.05, 0.35) * whole * (1 + attempt / 10))
    if (ended := os.waitpid(child, os.WNOHANG))[0]:
        assert ended[1] == 0
        break
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    print("killed", flush=True)
assert [os.waitpid(child, 0)[1] for child in [start("shared"), start("shared")]] == [0, 0]
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and kill -9")
def test_killed_and_rival_runs_end_like_an_unbroken_one(tiny_data, tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
    done = subprocess.run(
        [sys.executable, "driver.py", tiny_data], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("killed") >= 3 and "Carrying on from step" in done.stdout
    for name in ("scores.parquet", "models/m/history.csv", "models/n/model.safetensors", "ensembles/e/metrics.json"):
        whole, killed, shared = ((tmp_path / run / name).read_bytes() for run in ("whole", "killed", "shared"))
        assert whole == killed == shared, name


def test_a_full_disk_leaves_the_last_good_checkpoint(tiny_data, tmp_path, monkeypatch, capsys):
    whole = train_model(load_crawl(tiny_data, tmp_path / "whole"), "resnet", epochs=1, **QUICK)
    crawl, save, calls = load_crawl(tiny_data, tmp_path / "full"), torch.save, []

    def fills_up(content, file):
        calls.append(file)
        if len(calls) > 4:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fills_up)
        patch.setattr("webvision_nb.core.loop.time.monotonic", iter(range(0, 10**7, 100)).__next__)
        with pytest.raises(UserError, match="disk space"):
            train_model(crawl, "resnet", epochs=1, **QUICK)
    assert train_model(crawl, "resnet", epochs=1, **QUICK).key == whole.key
    assert "Carrying on from step 4" in capsys.readouterr().out


def test_changes_make_new_outputs_and_lose_none(tmp_path):
    root, run = tmp_path / "crawl", tmp_path / "run"
    write_crawl(root, ["a", "b"] * 10)

    def train(**options):
        return train_model(load_crawl(root, run), "resnet", name="m", **{"epochs": 1, **QUICK, **options})

    first = train()
    os.utime(root / "img/0.png")
    assert train().folder == first.folder
    (run / "models/m/notes.txt").write_text("mine")
    longer = train(epochs=2)
    picture(99).save(root / "img/0.png")
    changed = train()
    assert len({first.folder, longer.folder, changed.folder}) == 3 and first.weights() and longer.weights()
    assert (run / "models/m/config.json").read_bytes() == (changed.folder / "config.json").read_bytes()
    assert [path.read_text() for path in run.rglob("notes.txt")] == ["mine"]
    train(force=True)
    assert len(list(run.glob(f"outputs/*{changed.folder.name}*/model.safetensors"))) == 2


def test_a_growing_crawl_checks_only_its_new_rows(tmp_path):
    root = tmp_path / "crawl"
    write_crawl(root, ["a", "b"] * 5)
    load_crawl(root, tmp_path / "run")
    picture(50).save(root / "new.png")
    (root / "train.csv").write_text((root / "train.csv").read_text() + "new.png,a\n")
    load_crawl(root, tmp_path / "run")
    assert sorted(len(np.load(path)) for path in (tmp_path / "run").glob("cache/checks-*/*.keys.npy")) == [1, 10]


def test_foreign_and_newer_folders_are_refused(tmp_path):
    (tmp_path / "rejected.csv").write_text("mine")
    with pytest.raises(UserError, match="no run folder"):
        Run(tmp_path)
    write_json(tmp_path / "run.json", {"format": 99})
    with pytest.raises(UserError, match="newer"):
        Run(tmp_path)


@pytest.mark.parametrize("part", ["keys", "values"])
@pytest.mark.parametrize("size", [0, 100, 200, None])
def test_a_damaged_cache_shard_is_computed_again(tmp_path, part, size):
    write_crawl(tmp_path / "crawl", ["a", "b"] * 10)
    before = load_crawl(tmp_path / "crawl", tmp_path / "run")
    [shard] = (tmp_path / "run").glob(f"cache/*/*.{part}.npy")
    shard.unlink() if size is None else os.truncate(shard, size)
    assert load_crawl(tmp_path / "crawl", tmp_path / "run", force=True).key == before.key


@pytest.mark.parametrize("name", ["run.json", "manifest.parquet", "crawl.json", "record.json"])
def test_another_damaged_run_file_is_named(tmp_path, name):
    write_crawl(tmp_path / "crawl", ["a", "b"] * 2)
    crawl = load_crawl(tmp_path / "crawl", tmp_path / "run")
    os.truncate((crawl.run.folder if name == "run.json" else crawl.folder) / name, 5)
    with pytest.raises(UserError, match=f"{name} is damaged. (Replace|Restore)"):
        load_crawl(tmp_path / "crawl", tmp_path / "run")


@pytest.mark.parametrize("fault", [MemoryError, AttributeError])
def test_a_fault_of_the_machine_is_not_remembered(tmp_path, monkeypatch, fault):
    def fails(*args, **kwargs):
        raise fault

    write_crawl(tmp_path / "crawl", ["a", "b"] * 2)
    with monkeypatch.context() as patch, pytest.raises((MemoryError, UserError), match="img/0.png"):
        patch.setattr("PIL.ImageOps.exif_transpose", fails)
        load_crawl(tmp_path / "crawl", tmp_path / "run")
    assert load_crawl(tmp_path / "crawl", tmp_path / "run").rejected.empty


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise OSError(28, 'No space left on device')", 2, "No space left on device"),
        ("import os, time; os.kill(os.getppid(), 2); time.sleep(30)", 130, "Stopped."),
    ],
)
def test_a_full_disk_and_ctrl_c_end_in_one_line(tmp_path, code, status, message):
    cells = [nbformat.v4.new_code_cell("", metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(code)]
    metadata = nbformat.read(notebook_folder() / "01_data.ipynb", 4).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "stage.ipynb")
    command = """
import sys, pathlib
from webvision_nb import cli
from webvision_nb.core import runner
runner.notebook_folder = pathlib.Path
cli.run_pipeline = lambda _: runner.run_notebook("stage", pathlib.Path("run"), {})
sys.exit(cli.main(["run", "demo"]))
"""
    done = subprocess.run([sys.executable, "-c", command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr and len(done.stderr.strip().splitlines()) == 1
