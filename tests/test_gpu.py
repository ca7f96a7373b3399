"""What only a GPU can show. `make gpu` runs these, and then the GPU's benchmarks."""

import numpy as np
import pytest
import torch
from conftest import picture

import webvision_nb as wv
from webvision_nb.cli import main
from webvision_nb.core.loader import View, view_batches
from webvision_nb.core.store import read_json

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"preset": "demo", "device": "cuda", "batch_size": 32}


@pytest.mark.parametrize("compile_from", [0, 10**9])
def test_a_model_learns_and_predicts_alike_on_the_cpu(compile_from, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("webvision_nb.core.loop.COMPILE_FROM_STEPS", compile_from)
    model, images = (
        wv.train_model(wv.load_crawl(tiny_data, tmp_path), "resnet", epochs=6, **ON_GPU),
        list(map(picture, range(8))),
    )
    assert model.metrics["top1"] > 0.4
    expected = wv.load_classifier(model.folder, "cpu").probabilities(images)
    for quick in (False, True):
        found = wv.load_classifier(model.folder, "cuda", quick=quick).probabilities(images)
        assert np.allclose(found, expected, atol=0.05)


def test_the_recipe_and_the_studies_run(tiny_data, tmp_path):
    crawl = wv.load_crawl(tiny_data, tmp_path)
    assert wv.run_recipe(crawl, signals="graph,probe", epochs=6, **ON_GPU).candidates["top1"].max() > 0.4
    assert "precision" in wv.run_tricks(crawl, tricks="precision,distillation", epochs=1, **ON_GPU)["arm"].tolist()
    assert wv.run_clam(crawl, [0.2], epochs=2, **ON_GPU)["validation"].max() > 0.15
    assert wv.run_transfer(crawl, backbones="random", preset="demo", device="cuda")["miou"].min() > 0.1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_one_model(tiny_data, tmp_path):
    options = ["--run-dir", str(tmp_path), "--preset", "demo", "--epochs", "6", "--batch-size", "32", "--devices", "2"]
    assert main(["run", str(tiny_data), *options]) == 0
    assert read_json(tmp_path / "models/recipe/metrics.json")["top1"] > 0.4


@pytest.mark.parametrize("count", [600, 1500])  # by threads, and by processes
def test_batches_that_are_copied_ahead_arrive_whole(count):
    images, view, busy = list(map(picture, range(count))), View(224), torch.randn(4096, 4096, device="cuda")
    found = [((busy @ busy).sum(), batch.clone())[1] for batch in view_batches(images, view, torch.device("cuda"))]
    assert torch.equal(torch.cat(found).cpu(), torch.cat(list(view_batches(images, view, torch.device("cpu")))))
