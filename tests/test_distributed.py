"""Two processes on the CPU stand in for two GPUs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CPU, QUICK

from webvision_nb import UserError, load_classifier, load_crawl, train_model, use_devices
from webvision_nb.core.distributed import process_group, spread
from webvision_nb.core.loop import Schedule, fit
from webvision_nb.core.sampling import Sampler, Targets, row_chances


@pytest.fixture
def two(monkeypatch):
    for module in ("core.cache", "ensemble.classifier"):
        monkeypatch.setattr(f"webvision_nb.{module}.SPREAD_FROM", 100)
    use_devices(2)
    yield
    use_devices(1)


def test_gradients_and_sampling_match_one_process(two, tmp_path):
    rng = np.random.default_rng(0)
    points, labels = torch.randn(200, 5), rng.choice(3, 200, p=[0.8, 0.15, 0.05])
    targets, sampler = Targets(labels, 3, rng.random(200)), Sampler(200, (row_chances(labels, "balanced"),))

    def learn():
        torch.manual_seed(0)
        network, seen = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)), []

        def inputs(steps, _):
            for rows, _ in steps:
                seen.extend(rows)
                yield points[rows]

        # An odd batch gives the members unequal parts.
        schedule = Schedule(3, 25, 0.1, mixup=0, accumulate=2, low_precision=False)
        history, _ = fit(network, inputs, targets, sampler, schedule, torch.device("cpu"), tmp_path / "c", lambda _: {})
        return torch.nn.utils.parameters_to_vector(network.parameters()).detach(), seen, history[-1]["loss"]

    alone, (first, second) = learn(), spread(learn, tmp_path, CPU, connected=True)
    assert torch.equal(first[0], second[0]) and torch.allclose(first[0], alone[0], atol=1e-5)
    assert sorted(first[1] + second[1]) == sorted(alone[1]) and first[2] == pytest.approx(alone[2])
    assert np.bincount(labels[first[1] + second[1]]) / 600 == pytest.approx([1 / 3] * 3, abs=0.06)


def test_predictions_are_shared_and_each_row_is_made_once(two, trained, tiny, tiny_data, tmp_path, monkeypatch):
    from webvision_nb.core.inference import predictions

    monkeypatch.chdir(tmp_path)
    crawl, rows = load_crawl(tiny_data, tmp_path / "run"), np.arange(600, 720)
    [shared] = predictions(crawl, [trained], rows, "centre", CPU)
    shards = [np.load(path) for path in (tmp_path / "run/cache").glob("predictions-*/*.keys.npy")]
    assert len(shards) == 2 and sorted(np.concatenate(shards)) == sorted(set(crawl.manifest["content"][rows]))
    files, classifier = crawl.manifest["file"][rows].tolist(), load_classifier(trained.folder)
    answers = classifier.predict(files)
    use_devices(1)
    assert np.allclose(shared[:], predictions(tiny, [trained], rows, "centre", CPU)[0][:], atol=1e-4)
    pd.testing.assert_frame_equal(answers, classifier.predict(files), atol=1e-4)


def test_a_failed_member_stops_the_work(two, tmp_path):
    with pytest.raises(UserError, match="Another device failed"):
        spread(lambda: 1 / (1 - process_group().rank), tmp_path, CPU)


def test_a_job_killed_under_torchrun_resumes_on_local_devices(two, tiny_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("webvision_nb.core.loop.CHECKPOINT_SECONDS", 0.2)
    settings = {"model": "resnet", "epochs": 3, "batch_size": 32, **QUICK}
    code = f"""import os, webvision_nb as wv, webvision_nb.core.loop as loop, webvision_nb.core.cache as cache
loop.CHECKPOINT_SECONDS, cache.SPREAD_FROM = 0.2, 100
os.setsid()
open("pid", "w").write(str(os.getpid()))
wv.train_model(wv.load_crawl({str(tiny_data)!r}, "run"), **{settings})"""
    scripts = Path(sys.executable).parent
    torchrun = [scripts / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    job = subprocess.Popen([*torchrun, scripts / "webvision", "team", sys.executable, "-c", code], cwd=tmp_path)
    try:
        while not list(tmp_path.glob("run/outputs/*/checkpoint.pt")):
            assert job.poll() is None
            time.sleep(0.05)
        os.killpg(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        assert job.wait(120) != 0
    finally:
        job.terminate()
    model = train_model(load_crawl(tiny_data, tmp_path / "run"), **settings)
    assert "Carrying on from step" in capsys.readouterr().out
    assert model.history["epoch"].tolist() == [1, 2, 3] and model.metrics["rows"] == 60 and model.metrics["top1"] > 0.25
