import multiprocessing
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from conftest import CPU, picture
from torchvision import transforms

from webvision_nb import UserError
from webvision_nb.core.augment import MEAN, STD, Augmentation, TrainingImages, random_boxes, recolour
from webvision_nb.core.loader import View, cut_view, in_threads, view_batches
from webvision_nb.core.model import prepare
from webvision_nb.core.networks import Architecture

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("files"), np.random.default_rng(0).integers(50, 90, (12, 2))
    for number, size in enumerate(sizes):
        picture(number, tuple(size)).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(12)], sizes


def batches(files, **options):
    steps = [(np.random.default_rng(n).permutation(12)[:4], np.random.default_rng(n)) for n in range(20)]
    return torch.cat(list(TrainingImages(*files, Augmentation(48, min_area=0.3), CPU, **options)(steps, 4)))


def test_the_number_of_workers_changes_nothing(files):
    assert torch.equal(batches(files, resident=False, workers=0), batches(files, resident=False, workers=2))


@ON_LINUX
def test_forked_workers_give_a_slow_reader_the_same_batches_and_then_end(files, monkeypatch):
    expected, sources = batches(files, resident=False, workers=0), files[0] * 10
    monkeypatch.setattr("webvision_nb.core.loader._forks", lambda *_: True)
    children, random_state = multiprocessing.active_children(), torch.get_rng_state()
    assert torch.equal(batches(files, resident=False, workers=2), expected)
    # Many more pieces than slots, so a slot that was written too early would show.
    found = [(time.sleep(0.02), batch)[1] for batch in view_batches(sources, View(224), CPU)]
    assert torch.equal(torch.cat(found)[:, 0], torch.cat([cut_view(source, View(224)) for source in sources]))
    assert multiprocessing.active_children() == children and torch.equal(torch.get_rng_state(), random_state)


def test_images_in_memory_get_the_same_crops_as_files(files):
    resident, streamed = batches(files, resident=True), batches(files, resident=False)
    assert resident.is_contiguous(memory_format=torch.channels_last)
    assert (resident - streamed).abs().mean() < 0.1 * (resident - streamed.flip(3)).abs().mean()


@pytest.mark.parametrize("width", [100, 300, 4000])
def test_boxes_are_distributed_like_torchvisions(width):
    torch.manual_seed(0)
    draw, image = transforms.RandomResizedCrop.get_params, torch.zeros(1, 200, width)
    theirs = np.array([draw(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(2000)])[:, [1, 0, 3, 2]] / [
        width,
        200,
        width,
        200,
    ]
    ours = random_boxes(np.full(2000, width / 200), 0.08, np.random.default_rng(0))
    assert ours.min() >= 0 and (ours[:, :2] + ours[:, 2:]).max() <= 1 + 1e-9
    assert np.allclose(ours.mean(0), theirs.mean(0), atol=0.02) and np.allclose(ours.std(0), theirs.std(0), atol=0.02)


@pytest.mark.parametrize("side", [7, 10, 300])
def test_recolouring_follows_its_formula_at_any_size(side):
    rng = np.random.default_rng(side)
    pixels = rng.integers(0, 256, (5, side, side, 3), dtype=np.uint8)
    factors, light = rng.uniform(0.6, 1.4, (5, 3)), rng.normal(0, 0.02, (5, 3))
    brightness, contrast, saturation = factors.T[:, :, None, None, None]
    x = pixels / 255 * brightness
    grey = (x @ [0.299, 0.587, 0.114])[..., None]
    x = contrast * (saturation * x + (1 - saturation) * grey) + (1 - contrast) * grey.mean((1, 2), keepdims=True)
    expected = ((x + light[:, None, None]).clip(0, 1) - MEAN) / STD
    assert np.allclose(
        recolour(torch.from_numpy(pixels), factors, light, MEAN, STD).permute(0, 2, 3, 1), expected, atol=1e-4
    )


def test_ten_crops_are_torchvisions():
    image = picture(0, (96, 64))
    finish = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    theirs = torch.stack([finish(crop) for crop in transforms.TenCrop(56)(image)])
    ours = prepare(cut_view(image, View(56, corners=True))[None], Architecture("resnet", "demo", 56), mirror=True)
    distances = (ours[:, None] - theirs).abs().amax((2, 3, 4))
    assert distances.min(0).values.max() < 1e-4 and distances.argmin(0).unique().numel() == 10


def test_a_thin_banner_is_not_blown_up():
    assert cut_view(picture(0, (60000, 1)), View(224)).shape == (1, 224, 224, 3)


def test_a_file_that_breaks_later_is_named_and_not_replaced(files, tmp_path):
    (tmp_path / "bad.png").write_text("oops")
    with pytest.raises(UserError, match="bad.png: not an image"):
        list(view_batches([files[0][0], tmp_path / "bad.png"], View(32), CPU))


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=ON_LINUX)])
def test_failures_keep_their_positions_across_batches_and_workers(files, monkeypatch, forks):
    monkeypatch.setattr("webvision_nb.core.loader.cores", lambda: 2 if forks else 3)
    monkeypatch.setattr("webvision_nb.core.loader._forks", lambda *_: forks)
    sources, failed, view = [*files[0], *files[0]], {}, View(224)
    sources[2] = sources[17] = b"oops"
    pixels = torch.cat(list(view_batches(sources, view, CPU, failed)))
    assert list(failed) == [2, 17] and len(pixels) == 24
    assert all(torch.equal(pixels[n], cut_view(sources[n], view)) for n in range(24) if n not in failed)


def test_reading_starts_no_process_uses_no_shared_memory_and_leaves_nothing_behind(files):
    threads, children, filters = set(threading.enumerate()), multiprocessing.active_children(), warnings.filters[:]
    batches = view_batches(files[0] * 50, View(224), CPU)
    assert not next(batches).is_shared() and multiprocessing.active_children() == children
    batches.close()
    assert set(threading.enumerate()) <= threads and warnings.filters == filters


def test_workers_stay_only_a_little_ahead():
    items = iter(range(1000))
    assert next(in_threads(str, items, workers=2, ahead=4)) == "0" and next(items) == 5


def test_pillows_warnings_are_held_back_in_the_workers(files, monkeypatch):
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 4000)  # it warns up to twice this
    with warnings.catch_warnings(action="error"):
        assert sum(map(len, view_batches(files[0] * 20, View(32), CPU))) == 240


def test_workers_that_take_turns_rest_while_the_reader_works():
    done = []
    for item in in_threads(lambda n: done.append(n) or n, range(12), workers=2, ahead=4, take_turns=True):
        assert len(done) == min(12, item // 5 * 5 + 5)


def test_workers_have_one_torch_thread_and_the_caller_keeps_its_own():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        seen = {
            (inner, torch.get_num_threads()) for inner in in_threads(lambda _: torch.get_num_threads(), range(9), 2, 2)
        }
    finally:
        torch.set_num_threads(before)
    assert seen == {(1, 3)}
