"""The paths that only large inputs take, and the benchmarks, on small inputs."""

import numpy as np
import pytest
from conftest import CPU
from sklearn.neighbors import NearestNeighbors

from webvision_nb import load_crawl
from webvision_nb.benchmarks.reading_speed import time_checks, time_inference
from webvision_nb.benchmarks.scale import STEPS
from webvision_nb.benchmarks.training_speed import time_to_accuracy, time_training
from webvision_nb.filter import pixels


def test_the_search_by_cells_finds_the_neighbours_in_features_on_disk(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(30, 24))[np.arange(3000) % 30] + 0.6 * rng.normal(size=(3000, 24))).astype(np.float32)
    expected = pixels.centred([points])
    monkeypatch.setattr(pixels, "IN_MEMORY", 0)
    monkeypatch.setattr(pixels, "EXACT_UP_TO", 0)
    mapped = pixels.centred([points], tmp_path)
    assert isinstance(mapped.base, np.memmap) and np.array_equal(mapped, expected) and not list(tmp_path.iterdir())
    cosines, rows = pixels.nearest(mapped, 10)
    exact = NearestNeighbors(n_neighbors=10, metric="cosine").fit(expected).kneighbors(expected)[1]
    assert (rows[:, :, None] == exact[:, None]).sum() / exact.size > 0.97
    assert np.allclose(cosines, np.einsum("nd,nkd->nk", expected, expected[rows]), atol=1e-5)


def test_the_scale_steps_do_their_work(tmp_path):
    found = {}
    for name, step in STEPS.items():
        (tmp_path / name).mkdir()
        found[name] = step(tmp_path / name, 2000)()
    assert len(found["lists"][0]) == 2000 and found["partial"][0].mean() == pytest.approx(0.53, abs=0.01)
    assert found["filter"]["f1"] > 0.9 and found["neighbours"]["recall"] > 0.99
    assert found["copies"]["recall_4_bits"] > 0.99


def test_both_sides_of_a_benchmark_do_the_same_work(tiny, tmp_path):
    assert all(float(row["note"].split()[-1]) > 0.99 for row in time_inference(tiny, CPU, 4, 1))
    ours, theirs = (int(word) for word in time_checks(tiny, 1)[0]["note"].split()[2:5:2])
    assert 0 < ours == pytest.approx(theirs, rel=0.3)
    assert [row["peer"] for row in time_training(tiny, "CIFAR-sized", CPU, 8)] == ["timm", "our step alone"]


@pytest.mark.parametrize("timm_is_right", [False, True])
def test_the_race_to_an_accuracy_stops_when_it_is_won(timm_is_right, tiny, tmp_path, monkeypatch):
    def hits(crawl, network, use, device):
        return np.full(len(crawl.rows(use)), timm_is_right)

    monkeypatch.setattr("webvision_nb.benchmarks.training_speed._timm_hits", hits)
    few = load_crawl(tiny.training[["image", "label"]][:100], tmp_path, root=tiny.root)
    [row] = time_to_accuracy(few, CPU, size=32, epochs=1)
    # Any run matches a peer that is always wrong. None matches one that is always right, and that is no win.
    assert (row["epochs"], row["ratio"] > 0) == ((3, False) if timm_is_right else (2, True))
