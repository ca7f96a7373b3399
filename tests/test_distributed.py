"""Two processes on the CPU stand in for two GPUs."""

import json
import os
import signal
import subprocess
import sys
import time

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CPU, QUICK
from notebook_tools import ALL, NBS, execute, printed

from webvision_nb import UserError, load_classifier, load_crawl, train_model
from webvision_nb.cli import main
from webvision_nb.core.distributed import RankFailed, launch
from webvision_nb.core.inference import predictions

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
PATIENCE = 600  # seconds, only so that a deadlock fails the test and does not hang the suite


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)


SCRIPT = """
import sys
import numpy as np, torch, webvision_nb as wv
wv.use_devices(2)
from webvision_nb.core.distributed import alone, gather, process_group
from webvision_nb.core.inference import predictions
from webvision_nb.core.loop import Schedule, fit
from webvision_nb.core.model import Model
from webvision_nb.core.sampling import Sampler, Targets, row_chances
from pathlib import Path

rng, cpu = np.random.default_rng(0), torch.device("cpu")
points, labels = torch.tensor(rng.normal(size=(200, 5))).float(), rng.choice(3, 200, p=[0.8, 0.15, 0.05])
targets, sampler = Targets(labels, 3, rng.random(200)), Sampler(200, (row_chances(labels, "balanced"),))

def learn():
    torch.manual_seed(0)
    network, seen = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)), []
    def inputs(steps, _):
        for rows, _ in steps:
            seen.extend(rows.tolist())
            yield points[rows]
    # An odd batch gives the ranks unequal parts.
    schedule = Schedule(3, 25, 0.1, mixup=0, accumulate=2, low_precision=False)
    history, _ = fit(network, inputs, targets, sampler, schedule, cpu, Path("checkpoint"), lambda _: {})
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach(), seen, history[-1]["loss"]

found = {"ranks": gather(learn(), "learnt"), "labels": labels}
with alone():
    found["alone"] = learn()
crawl = wv.load_crawl(sys.argv[1], "run")
found["predictions"] = gather(predictions(crawl, [Model(sys.argv[2])], np.arange(600, 720), "centre", cpu)[0][:], "")
try:
    gather(None, f"call {process_group().rank}")
except wv.UserError as error:
    found["mismatch"] = str(error)
print("printed by", process_group().rank)
if not process_group().rank:
    torch.save(found, "found.pt")
"""


@pytest.fixture(scope="module")
def script(trained, tiny_data, tmp_path_factory):
    """What an ordinary script that calls `use_devices(2)` found, and its folder."""
    folder = tmp_path_factory.mktemp("script")
    (folder / "script.py").write_text(SCRIPT)
    command, environment = (
        [sys.executable, "script.py", tiny_data, trained.folder],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and done.stdout.strip() == "printed by 0", done.stderr
    return torch.load(folder / "found.pt", weights_only=False) | {"folder": folder}


def test_gradients_and_sampling_match_one_process(script):
    alone, (first, second) = script["alone"], script["ranks"]
    assert torch.equal(first[0], second[0]) and torch.allclose(first[0], alone[0], atol=1e-5)
    assert sorted(first[1] + second[1]) == sorted(alone[1]) and first[2] == pytest.approx(alone[2])
    assert np.bincount(script["labels"][first[1] + second[1]]) / 600 == pytest.approx([1 / 3] * 3, abs=0.06)


def test_predictions_are_shared_and_each_row_is_made_once(script, trained, tiny):
    rows = np.arange(600, 720)
    shards = [np.load(path) for path in script["folder"].glob("run/cache/predictions-*/*.keys.npy")]
    assert len(shards) == 2 and sorted(np.concatenate(shards)) == sorted(set(tiny.manifest["content"][rows]))
    for shared in script["predictions"]:
        assert np.allclose(shared, predictions(tiny, [trained], rows, "centre", CPU)[0][:], atol=1e-4)


def test_ranks_that_go_different_ways_are_told_so(script):
    assert "must make the same calls" in script["mismatch"]


def test_predict_on_two_devices_gives_the_same_table_and_status(trained, tiny, tmp_path):
    (tmp_path / "broken.jpg").write_text("<html>")
    files, handler = [*tiny.manifest["file"][:20], "broken.jpg"], signal.getsignal(signal.SIGINT)
    assert main(["predict", str(trained.folder), *files, "--devices", "2"]) == 1
    ours, alone = pd.read_csv("predictions.csv"), load_classifier(trained.folder).predict(files[:-1])
    assert ours["label"][:-1].tolist() == alone["label"].tolist() and pd.isna(ours["label"][20])
    assert np.allclose(ours["confidence"][:-1], alone["confidence"], atol=1e-3)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("raise ValueError('the disk is on fire')", "the disk is on fire"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
    ],
)
def test_a_rank_that_dies_ends_the_job_with_its_message(death, message, tmp_path):
    """The leader is busy for an hour, or else waits for the other. It must be stopped either way."""
    code = f"""
import os, time, webvision_nb as wv
from webvision_nb.core.distributed import gather, is_follower
wv.use_devices()
open(f"pid{{os.environ['RANK']}}", "w").write(str(os.getpid()))
gather(None, "started")
if is_follower():
    {death}
{"time.sleep(3600)" if "kill" in death else "gather(None, 'never')"}
"""
    with pytest.raises(RankFailed, match=f"(?s)Rank 1 stopped the job.*{message}"):
        launch(2, ["-c", code])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid0").read_text()), 0)


def test_a_job_killed_under_torchrun_resumes_on_one_device(tiny_data, tmp_path, capsys):
    settings = {"model": "resnet", "epochs": 3, "batch_size": 32, **QUICK}
    (tmp_path / "job.py").write_text(f"""import os, webvision_nb as wv, webvision_nb.core.loop as loop
wv.use_devices()
loop.CHECKPOINT_SECONDS = 0.2
open("pid" + os.environ["RANK"], "w").write(str(os.getpid()))
wv.train_model(wv.load_crawl({str(tiny_data)!r}, "run"), **{settings})""")
    job = subprocess.Popen([*TORCHRUN, "job.py"], stderr=subprocess.DEVNULL)
    try:
        while not list(tmp_path.glob("run/outputs/*/checkpoint.pt")):
            assert job.poll() is None
            time.sleep(0.05)
        os.kill(int((tmp_path / "pid1").read_text()), signal.SIGKILL)
        assert job.wait(PATIENCE) != 0
    finally:
        job.terminate()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("webvision_nb.core.loop.CHECKPOINT_SECONDS", 0.2)  # it is part of the method
        model = train_model(load_crawl(tiny_data, tmp_path / "run"), **settings)
    assert "Carrying on from step" in capsys.readouterr().out
    assert model.history["epoch"].tolist() == [1, 2, 3] and model.metrics["rows"] == 60 and model.metrics["top1"] > 0.25


def test_the_command_runs_under_torchrun(tiny_data, tmp_path):
    options = ["--run-dir", "run", "--preset", "demo", "--epochs", "3", "--batch-size", "32", "--signals", "probe,rank"]
    command = [*TORCHRUN, "-m", "webvision_nb", "--", "run", tiny_data, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and done.stdout.count("Done in") == 1, done.stderr[-3000:]
    assert json.loads((tmp_path / "run/models/recipe/metrics.json").read_text())["top1"] > 0.25
    assert not list(tmp_path.glob("run/outputs/replaced-*")) and (tmp_path / "run/report.html").exists()
    shards = [np.load(path) for path in tmp_path.glob("run/cache/features-*/*.keys.npy")]
    assert shards and max(map(len, shards)) <= 360  # no rank encoded more than half of the 720 pictures


def test_a_stage_starts_its_ranks_and_then_only_draws(tiny_data, tmp_path):
    settings = {"data": str(tiny_data), "run_dir": "run", "model": "resnet", "epochs": 1, "preset": "demo"}
    done = execute(NBS / "03_train.ipynb", tmp_path, devices=2, force=True, **settings)
    assert "Training resnet" not in printed(done) and "image/png" in str([cell.get("outputs") for cell in done.cells])
    assert len(list(tmp_path.glob("run/outputs/*/model.safetensors"))) == 1
    assert len(list(tmp_path.glob("run/cache/predictions-*/*.keys.npy"))) == 4  # validation and test, from each rank


def test_the_ranks_of_a_stage_reach_all_of_its_work():
    """They stop at the end of the cell that starts them."""
    for path in ALL:
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        for start in (number for number, cell in enumerate(cells) if "\nuse_devices(devices)" in cell):
            assert not any(word in cell for cell in cells[start + 1 :] for word in ("force=", "**options")), path.name


def test_more_devices_than_the_machine_has_are_refused():
    with pytest.raises(UserError, match="devices cannot be 9999"):
        launch(9999, [])
