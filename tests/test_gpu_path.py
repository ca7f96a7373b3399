"""What a CPU or the meta device can show of the code that runs on a GPU."""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CPU, picture
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from webvision_nb import UserError, load_classifier
from webvision_nb.core import loader, model
from webvision_nb.core.device import can_compile, pick_device
from webvision_nb.core.distributed import process_group
from webvision_nb.core.loop import MovingAverage, Schedule, fit, make_optimiser
from webvision_nb.core.networks import Architecture, Network
from webvision_nb.core.sampling import Sampler, Targets
from webvision_nb.studies.task_networks import Detector


def test_an_overflow_in_the_first_step_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, 1e30))  # what memory may hold
    ours = nn.Linear(3, 2)
    plain, inputs = copy.deepcopy(ours), torch.randn(4, 3)
    optimiser, scaler = make_optimiser(ours, Schedule(1, 4, 0.1, weight_decay=0)), torch.amp.GradScaler("cpu")
    reference = torch.optim.SGD(plain.parameters(), optimiser.defaults["lr"], momentum=0.9, nesterov=True)
    for factor in (torch.inf, 1, 1):
        optimiser.zero_grad()
        scaler.scale(factor * ours(inputs).square().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
    for _ in range(2):
        reference.zero_grad()
        plain(inputs).square().sum().backward()
        reference.step()
    assert torch.allclose(ours.weight, plain.weight, atol=1e-6)


def test_training_goes_on_where_compiling_fails(tmp_path, monkeypatch, capsys):
    def no_triton(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation.")

    real, points = torch.compile, torch.randn(64, 2)
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=no_triton))
    targets, inputs = Targets((points[:, 0] > 0).long().numpy(), 2), lambda steps, _: (points[r] for r, _ in steps)
    schedule = Schedule(5, 16, 0.1, mixup=0)
    history, _ = fit(
        nn.Linear(2, 2), inputs, targets, Sampler(64), schedule, CPU, tmp_path / "c", lambda _: {}, compiled=True
    )
    assert history[-1]["loss"] < history[0]["loss"] and "without torch.compile" in capsys.readouterr().out
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend="eager"))
    assert can_compile(CPU)


def test_the_moving_average_is_torchs_to_the_bit():
    network = nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40))
    ours, theirs = (
        MovingAverage(network, 0.8),
        AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True),
    )
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    for step in range(12):
        network(torch.randn(8, 30)).sin().sum().backward()
        optimiser.step()
        ours.update(first=step == 0)
        theirs.update_parameters(network)
    torch.testing.assert_close(ours.network.state_dict(), theirs.module.state_dict(), rtol=0, atol=0)


def test_the_moving_average_never_touches_the_host():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            places.update(one.device.type for one in args if isinstance(one, torch.Tensor))
            return function(*args, **kwargs or {})

    places = set()
    average = MovingAverage(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to("meta"), 0.9)
    with Watch():  # reading a value of the meta device would raise
        average.update(first=True)
        average.update(first=False)
    assert places == {"meta"}


def test_a_batch_is_copied_on_a_side_stream_while_the_one_before_is_used(monkeypatch):
    events = []

    class Pinned(SimpleNamespace):
        def to(self, device, non_blocking):
            events.append(f"copy {self.number}" if non_blocking and events[-1] == "on side" else "blocking copy")
            return self

        def record_stream(self, stream):
            assert stream is main

    side = SimpleNamespace(record_event=lambda: events[-1])
    main = SimpleNamespace(wait_event=lambda event: events.append(f"wait for {event}"))
    monkeypatch.setattr("webvision_nb.core.device._copy_stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: main)
    monkeypatch.setattr(
        torch.cuda, "stream", lambda on: contextlib.nullcontext(on is side and events.append("on side"))
    )
    for batch in loader._sent_ahead([Pinned(number=n) for n in range(3)], torch.device("cuda")):
        events.append(f"use {batch.number}")
    expected = "copy 0,copy 1,wait for copy 0,use 0,copy 2,wait for copy 1,use 1,wait for copy 2,use 2"
    assert [event for event in events if event != "on side"] == expected.split(",")


def test_anchors_and_boxes_stay_in_float32_under_mixed_precision():
    detector, seen = Detector(Network(Architecture("resnet", "demo", 64), 0), 2, 64, 16).eval(), {}
    rpn, predictor = detector.rcnn.rpn, detector.rcnn.roi_heads.box_predictor
    rpn.anchor_generator.register_forward_hook(lambda _, __, out: seen.update(anchors=out[0]))
    predictor.bbox_pred.register_forward_hook(lambda _, __, out: seen.update(layer=out))
    with torch.no_grad():
        detector([torch.rand(3, 64, 100)])
        exact = seen["anchors"]
        with torch.autocast("cpu", torch.bfloat16):
            [found] = detector([torch.rand(3, 64, 100)])
    assert seen["layer"].dtype == torch.bfloat16 and found["boxes"].dtype == torch.float32
    assert seen["anchors"].dtype == torch.float32 and np.array_equal(seen["anchors"], exact)


@pytest.mark.parametrize("place", [0, 3])
def test_each_process_takes_the_visible_gpu_of_its_place_on_its_machine(place, monkeypatch):
    """torch counts within CUDA_VISIBLE_DEVICES, so with 4,5,6,7 a second machine's first process is on GPU 4."""
    chosen = []
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "set_device": chosen.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    for name, value in {"rank": 4 + place, "size": 8, "world": 8, "local_rank": place}.items():
        monkeypatch.setattr(process_group(), name, value)
    assert pick_device("auto") == pick_device(f"cuda:{place}") == torch.device("cuda", place) and chosen[0] == place
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        pick_device("cuda:2")


@pytest.mark.parametrize("quick", [False, True])
def test_a_classifier_never_leaves_its_precision_to_the_device(quick, trained, monkeypatch):
    asked, real = [], model.crop_features
    monkeypatch.setattr(model, "crop_features", lambda *given: (asked.append(given[3]), real(*given))[1])
    load_classifier(trained.folder, "cpu", quick=quick).probabilities(picture(0))
    assert asked == [quick]  # None would let a GPU round


def test_a_mac_is_told_to_use_its_cpu():
    with pytest.raises(UserError, match="Mac runs on its CPU"):
        pick_device("mps")
