"""The three studies: their switches against torch and timm, their metrics against formulas, and their verdicts."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import CPU, QUICK
from PIL import Image
from sklearn.metrics import jaccard_score
from study_tables import TABLES
from torchvision.ops import box_iou

from webvision_nb import UserError, load_crawl, run_clam, run_transfer, run_tricks
from webvision_nb.core.loop import Schedule, fit, make_optimiser, rate_factor
from webvision_nb.core.losses import distillation_loss
from webvision_nb.core.networks import Architecture, Network, size_and_cost
from webvision_nb.core.presets import Options
from webvision_nb.core.sampling import Sampler, Targets
from webvision_nb.core.study import ResultsFile, seed_gain, verdict
from webvision_nb.studies.arms import ABLATION_SETTINGS, TRICKS, Ablation, arm_schedule, initialise, pixels_seen
from webvision_nb.studies.clam import clam_claims, human_labels, noise_name
from webvision_nb.studies.mislabel import WithAuxiliaryHead, planted
from webvision_nb.studies.scenes import read_ade, read_voc, simulate_scenes
from webvision_nb.studies.task_networks import Pyramid, pixel_scores, voc_map
from webvision_nb.studies.tasks import Detection, Segmentation
from webvision_nb.studies.transfer import find_backbone
from webvision_nb.studies.tricks import ablation_arms, summarise_tricks


@pytest.mark.parametrize(("ours", "theirs"), [("resnet_b", "resnet50"), ("resnet_bcd", "resnet50d")])
def test_tweaked_resnets_are_timms(ours, theirs):
    mine, other = Network(Architecture(ours, "paper", 64), 0).backbone, timm.create_model(theirs, num_classes=0)
    initialise(other, zero_gamma=False)
    mine.load_state_dict(other.state_dict())
    images = torch.randn(2, 3, 64, 64)
    assert torch.allclose(mine.eval()(images), other.eval()(images))


def test_the_original_resnet_has_its_published_size():
    parameters, flops = size_and_cost(Architecture("resnet_a", "paper", 224), 1000)
    assert parameters == 25_557_032 and flops / 2e9 == pytest.approx(3.86, abs=0.01)


def test_the_baseline_has_no_trick_and_each_switch_changes_one_thing():
    plain = arm_schedule([], ABLATION_SETTINGS["paper"])
    assert (plain.batch_size, plain.learning_rate, plain.epochs) == (256, 0.1, 120)
    assert not (plain.warmup or plain.smoothing or plain.mixup or plain.low_precision)
    assert {group["weight_decay"] for group in make_optimiser(torch.nn.Linear(2, 2), plain).param_groups} == {1e-4}
    changes = {"scaling": {"batch_size": 1024, "learning_rate": 0.4}, "warmup": {"warmup": 5 / 120}}
    changes |= {"biases": {"decay_biases": False}, "precision": {"low_precision": True}, "cosine": {"decay": "cosine"}}
    changes |= {"smoothing": {"smoothing": 0.1}, "mixup": {"mixup": 0.2, "epochs": 200}}
    for trick in TRICKS:
        assert arm_schedule([trick], ABLATION_SETTINGS["paper"], longer=True) == replace(
            plain, **changes.get(trick, {})
        )
    rates = [rate_factor(epoch, 120, 0, "step") for epoch in (0, 29, 30, 59, 60, 90, 119)]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01, 0.001, 0.001])


@pytest.mark.parametrize("preset", ["demo", "small"])
def test_every_arm_starts_out_seeing_every_pixel(tiny, preset):
    study, arms = Ablation(tiny, "resnet", None, Options(preset=preset)), ablation_arms(list(TRICKS), True)
    torch.manual_seed(0)
    for architecture in {study.architecture(tricks) for tricks in arms.values()} | {study.architecture("", True)}:
        network = Network(architecture, 10)
        for zero_gamma in (False, True):
            initialise(network, zero_gamma)
            assert pixels_seen(network) == 32 * 32, architecture
    blind = Network(replace(study.architecture("bc"), three_stages=False), 10)
    initialise(blind, zero_gamma=True)
    assert pixels_seen(blind) < 100


def test_distillation_has_the_gradient_of_hintons_loss():
    logits, taught = torch.randn(8, 5, requires_grad=True), 9 * torch.randn(8, 5)
    theirs = 400 * F.kl_div((logits / 20).log_softmax(1), (taught / 20).softmax(1), reduction="sum")
    found = [torch.autograd.grad(loss, logits)[0] for loss in (distillation_loss(logits, taught, 20), theirs)]
    assert torch.allclose(*found, atol=1e-5)


def train_line(tmp_path, targets, teacher=None, **changes):
    torch.manual_seed(0)
    line, points, seen = torch.nn.Linear(2, 2), torch.eye(2).repeat(16, 1), []

    def inputs(steps, _):
        return (points[rows] for rows, _ in steps)

    def note(_):
        seen.append(line.weight.detach().clone())
        return {}

    schedule = Schedule(4, 32, 1.0, warmup=0, mixup=0, smoothing=0, decay="none", **changes)
    return pd.DataFrame(fit(line, inputs, targets, Sampler(32), schedule, CPU, tmp_path / "c", note, teacher)[0]), seen


def test_labels_can_change_by_epoch_and_both_accuracies_are_counted(tmp_path):
    truth = np.arange(32) % 2
    history, _ = train_line(tmp_path, Targets(np.stack([truth, truth, truth, 1 - truth]), 2, truth=truth))
    assert history[["train_given", "train_true"]].to_numpy()[2:].tolist() == [[1, 1], [0, 1]]


def test_a_teacher_is_heard(tmp_path):
    truth = np.arange(32) % 2
    history, _ = train_line(tmp_path, Targets(truth, 2, truth=truth), teacher=lambda points: 9 * points.flip(1))
    assert history["train_given"].iloc[-1] == 0


def test_averaging_ends_on_the_moving_average(tmp_path):
    _, plain = train_line(tmp_path, Targets(np.arange(32) % 2, 2))
    _, averaged = train_line(tmp_path, Targets(np.arange(32) % 2, 2), average=0.5)
    assert torch.allclose(averaged[-1], plain[0] / 8 + plain[1] / 8 + plain[2] / 4 + plain[3] / 2)


def test_an_ablation_resumes_arm_by_arm_and_does_not_become_the_runs_model(tiny_data, tmp_path, capsys):
    crawl, settings = load_crawl(tiny_data, tmp_path), {"epochs": 1, "train_rows": 64, **QUICK}
    run_tricks(crawl, tricks="cosine", **settings)
    capsys.readouterr()
    runs = run_tricks(crawl, tricks="distillation,cosine", leave_one_out=True, **settings)
    trained = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert trained == ["teacher", "distillation", "without-cosine"]
    top1, gains = runs.set_index("arm")["top1"], summarise_tricks(runs).set_index("arm")
    assert gains["gain"]["without cosine decay"] == pytest.approx(top1["distillation"] - top1["without-cosine"])
    assert set(gains.dropna(subset="gain")["verdict"]) == {"inconclusive"}
    assert not (tmp_path / "latest.json").exists()
    with pytest.raises(UserError, match="needs model=resnet"):
        run_tricks(crawl, "mobilenet", "gamma", **settings)


def test_an_ablation_carries_on_from_its_table_with_no_run_folder(tiny_data, tmp_path, capsys):
    def run(folder, arms):
        settings = {"results": tmp_path / "tricks.csv", "epochs": 1, "train_rows": 64, **QUICK}
        runs = run_tricks(load_crawl(tiny_data, tmp_path / folder), tricks="cosine,distillation", arms=arms, **settings)
        return runs, [line.split()[1] for line in capsys.readouterr().out.splitlines()]

    first, trained = run("first", "baseline,distillation")
    assert trained == ["baseline", "teacher", "distillation"] and (first["processor_seconds"] > 0).all()
    gains = summarise_tricks(first).set_index("arm")["gain"]
    assert np.isnan(gains["+ distillation"]) and not np.isnan(gains["all up to distillation"])
    second, trained = run("second", None)
    assert trained == ["cosine"] and second["arm"].tolist() == ["baseline", "cosine", "teacher", "distillation"]
    assert second["top1"][[0, 2, 3]].tolist() == pytest.approx(first["top1"].tolist(), abs=1e-5)
    assert len(pd.read_csv(tmp_path / "tricks.csv")) == 4


def test_a_table_of_results_keeps_to_one_set_of_settings(tiny, tmp_path):
    path, key = tmp_path / "results.csv", {"arm": "a", "seed": 0}

    def value(measured, crawl=tiny, epochs=1, force=False):
        return ResultsFile(path, crawl, {"epochs": epochs}, CPU, force).rows(key, lambda: [{"x": measured}])["x"].item()

    assert [value(1), value(2), value(3, force=True), value(4)] == [1, 1, 3, 3]
    assert value(5, replace(tiny, manifest=tiny.manifest[::-1])) == 3
    with pytest.raises(UserError, match="epochs=1, epochs=2"):
        value(6, epochs=2, force=True)
    with pytest.raises(UserError, match="data="):
        value(7, replace(tiny, manifest=tiny.manifest.assign(label=tiny.manifest["label"].replace("bag", "boot"))))
    for foreign in ("", "image,label\na.png,bag\n"):
        path.write_text(foreign)
        with pytest.raises(UserError, match="not a study's table"):
            value(8)
        assert path.read_text() == foreign


@pytest.mark.parametrize(("family", "network"), [("inception", "inception_v3"), ("mobilenet", "mobilenetv1_100")])
def test_the_other_families_run(tiny, family, network):
    runs = run_tricks(tiny, family, "cosine", epochs=1, train_rows=16, **QUICK)
    assert runs["network"].tolist() == [network] * 2 and runs["logit_gap"].notna().all()


def test_arms_are_cumulative():
    assert ablation_arms(["b", "c"]) == {"baseline": [], "b": ["b"], "c": ["b", "c"]}


def test_the_interval_over_seeds_is_welchs():
    # Equal spreads of 1 over three seeds give 4 degrees of freedom, whose 97.5% point is 2.776.
    found = seed_gain([4, 5, 6], [1, 2, 3])
    assert found["high"] - 3 == 3 - found["low"] == pytest.approx(2.776 * math.sqrt(2 / 3), abs=1e-3)


def test_an_interval_that_holds_zero_is_inconclusive():
    intervals = [(0.01, 0.2), (-0.2, -0.01), (-0.01, 0.3), (-0.001, 0.001), (np.nan, np.nan)]
    assert [verdict(*pair) for pair in intervals] == ["helps", "hurts", *["inconclusive"] * 3]


def voc07(truths, detections):
    """The VOC kit's rule, for one class."""
    found = sorted(
        ((-s, n, box) for n, (b, _, scores) in enumerate(detections) for box, s in zip(b, scores, strict=True)),
        key=lambda d: d[0],
    )
    taken, hits = set(), []
    for _, image, box in found:
        overlaps = box_iou(torch.tensor(box[None]), torch.tensor(truths[image][0]))[0]
        best = (image, int(overlaps.argmax()))
        if overlaps.max() < 0.5 or not truths[image][2][best[1]]:
            hits.append(bool(overlaps.max() >= 0.5) and best not in taken)
            taken |= {best} if hits[-1] else set()
    recall = np.cumsum(hits) / sum((~difficult).sum() for _, _, difficult in truths)
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)])


@pytest.mark.parametrize("seed", range(4))
def test_map_follows_the_voc07_rule(seed):
    rng, edges = np.random.default_rng(seed), np.array([[50.0 * n, 0, 50 * n + 30, 30] for n in range(5)])
    truths = [(edges, np.ones(5, int), rng.random(5) < 0.2) for _ in range(6)]
    detections = [
        (edges[rng.integers(5, size=8)] + rng.normal(0, 4, (8, 4)), np.ones(8, int), rng.random(8)) for _ in truths
    ]
    assert 0.1 < voc_map(truths, detections) == pytest.approx(voc07(truths, detections))


def test_pixel_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, guess = rng.integers(0, 4, (3, 9, 9)), rng.integers(1, 4, (3, 9, 9))
    counted = truth[truth > 0], guess[truth > 0]
    expected = {"pixel_accuracy": np.equal(*counted).mean(), "miou": jaccard_score(*counted, average="macro")}
    assert pixel_scores(zip(truth, guess, strict=True), 5) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["resnet_a", "seresnext5", "octresnet", "densenet", "inception_v3", "test_vit"])
def test_any_backbone_gives_a_pyramid(name):
    pyramid = Pyramid(Network(Architecture(name, "demo", 160), 0), 8)
    maps = list(pyramid(torch.rand(2, 3, 160, 192)).values())
    assert [one.shape[1] for one in maps] == [8] * 3 and maps[0].shape[3] > maps[1].shape[3] > maps[2].shape[3]
    sum(one.square().sum() for one in maps).backward()
    assert any(parameter.grad is not None for parameter in pyramid.body.parameters())


def test_a_three_stage_backbone_gets_the_usual_strides(tiny):
    backbone = find_backbone(Ablation(tiny, "resnet", None, Options(preset="small")), "random")
    maps = Pyramid(backbone.network(), 8)(torch.rand(1, 3, 192, 192)).values()
    assert backbone.architecture.three_stages and [192 // one.shape[2] for one in maps] == [8, 16, 32]


@pytest.fixture
def scenes(tmp_path):
    simulate_scenes(tmp_path, 12)
    return tmp_path


def test_boxes_and_masks_follow_their_flipped_and_resized_pictures(scenes):
    boxed, masked = Detection(read_voc(scenes / "voc"), 192, 8, CPU), Segmentation(read_ade(scenes / "ade"), 96, 8, CPU)
    steps = [(np.arange(9), np.random.default_rng(0))]
    for image, target in zip(*next(boxed.inputs(steps, 9)), strict=True):
        for left, top, right, bottom in target["boxes"].int():
            image[:, max(0, top - 2) : bottom + 2, max(0, left - 2) : right + 2] = 0
        assert image.max() < 0.2
    images, masks = next(masked.inputs(steps, 9))
    assert images[:, 0][masks == 1].mean() < 0.1 < 0.4 < images[:, 0][masks > 1].mean()


def test_broken_annotations_are_named(scenes):
    (scenes / "voc/Annotations/3.xml").write_text("<annotation><object>")
    with pytest.raises(UserError, match=r"3\.xml"):
        read_voc(scenes / "voc")
    Image.new("RGB", (96, 96)).save(scenes / "ade/annotations/training/3.png")
    with pytest.raises(UserError, match=r"3\.png is in colour"):
        read_ade(scenes / "ade")
    with pytest.raises(UserError, match="not in PASCAL"):
        read_voc(scenes / "ade")


def test_a_trained_model_transfers(tiny, trained, scenes):
    [row] = run_transfer(tiny, scenes / "voc", scenes / "ade", "base", epochs=24, batch_size=2, **QUICK).to_dict(
        "records"
    )
    assert row["top1"] == trained.metrics["top1"] and row["map"] > 0 and row["pixel_accuracy"] > 0.7
    assert row["miou"] > 0.25  # calling every pixel background gives under 0.2


def test_a_stored_backbone_is_not_trained_again(tiny, tiny_data, trained, scenes, capsys):
    settings = {"masks": scenes / "ade", "results": scenes / "transfer.csv", "epochs": 1, **QUICK}
    first = run_transfer(tiny, backbones="baseline", **settings)
    capsys.readouterr()
    second = run_transfer(load_crawl(tiny_data, scenes / "run"), backbones="baseline,random", **settings)
    assert capsys.readouterr().out == "Segmentation on the backbone random.\n"
    assert second["miou"][0] == pytest.approx(first["miou"][0], abs=1e-5)
    with pytest.raises(UserError, match="base may differ"):
        run_transfer(tiny, backbones="base", **settings)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_share_is_mislabelled(seed):
    rng = np.random.default_rng(seed)
    classes, rate = rng.integers(2, 12), rng.random()
    truth = rng.integers(classes, size=rng.integers(50, 500))
    fresh = planted(truth, classes, rate, seed, 4)
    assert set((fresh != truth).sum(axis=1)) == {round(rate * len(truth))} and fresh.max() < classes
    assert np.array_equal(fresh[0], planted(truth, classes, rate, seed)) and not np.array_equal(fresh[0], fresh[1])


def test_the_auxiliary_head_learns_at_299_px(tmp_path):
    learner = WithAuxiliaryHead(Network(Architecture("inception_v3", "paper", 299), 3), 3)
    before, schedule = learner.auxiliary.fc.bias.clone(), Schedule(1, 2, 0.1, warmup=0)

    def inputs(steps, _):
        return (torch.rand(2, 3, 299, 299) for _ in steps)

    fit(learner, inputs, Targets(np.zeros(2, int), 3), Sampler(2), schedule, CPU, tmp_path / "c", lambda _: {})
    assert learner.auxiliary.fc.bias[0] > before[0]


def test_peoples_labels_are_matched_by_picture(tiny, tiny_data, tmp_path):
    table = pd.read_csv(tiny_data / "train.csv")[::-1].replace({"label": {"bag": "boot"}})
    other, rows = load_crawl(table, tmp_path, root=tiny_data), np.flatnonzero(~tiny.training["group"].duplicated(False))
    given = np.array(tiny.classes)[human_labels(tiny, rows, other)]
    assert given.tolist() == tiny.training["label"][rows].replace("bag", "boot").tolist()
    runs = run_clam(tiny, [0.5], human=[other], epochs=1, train_rows=64, **QUICK)
    assert runs["mode"].tolist() == ["none", "fixed", "smoothing", "fresh", "human"]
    assert (runs["train_given"] == runs["train_true"])[[0, 2]].all()


def test_clam_carries_on_from_its_table(tiny, tiny_data, tmp_path, capsys):
    settings = {"results": tmp_path / "clam.csv", "epochs": 2, "train_rows": 64, **QUICK}
    first = run_clam(tiny, [0.5], **settings)
    capsys.readouterr()
    second = run_clam(load_crawl(tiny_data, tmp_path / "run"), [0.5], seeds=2, **settings)
    assert [line[-7:] for line in capsys.readouterr().out.splitlines()] == ["seed 1."] * 4
    assert np.allclose(second.query("seed == 0")["validation_loss"], first["validation_loss"], atol=1e-5)
    # Four steps leave the network near chance, where the loss is ln K.
    assert first["validation_loss"].to_numpy() == pytest.approx(math.log(len(tiny.classes)), abs=0.3)


def clam_runs(train_true, validation, validation_loss):
    """Three seeds without noise, and three with fixed noise that end on these figures."""
    rows = []
    for mode, rate, figures in (
        ("none", 0.0, (0.93, 0.6, 1.5)),
        ("fixed", 0.4, (train_true, validation, validation_loss)),
    ):
        for seed, epoch in np.ndindex(3, 10):
            row = {"arm": noise_name(mode, rate), "mode": mode, "rate": rate, "seed": seed, "epoch": epoch + 1}
            names, luck = ("train_true", "validation", "validation_loss"), seed / 100
            row |= {name: figure + luck for name, figure in zip(names, figures, strict=True)}
            rows.append(row | {"train_given": 0.9 + luck, "loss": 0.1, "rows": 5000})
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("figures", "verdicts"),
    [
        ((0.56, 0.41, 2.5), ["holds", "holds"]),  # errors learnt by heart, which narrows the gap on the true labels
        ((0.85, 0.70, 1.0), ["does not hold", "does not hold"]),
        ((0.85, 0.60, 1.0), ["inconclusive", "does not hold"]),
        ((0.85, 0.50, 1.0), ["holds", "holds"]),
        ((0.70, 0.60, 1.5), ["inconclusive", "inconclusive"]),
    ],
)
def test_over_fitting_is_read_from_validation_loss_and_accuracy(figures, verdicts):
    runs = clam_runs(*figures)
    assert clam_claims(runs)["verdict"].tolist() == ["inconclusive", *verdicts]
    assert set(clam_claims(runs[runs["seed"] == 0])["verdict"]) == {"inconclusive"}


def test_the_first_two_claims_follow_the_curves():
    runs = clam_runs(0.9, 0.6, 1.5).replace({"arm": {"fixed 40%": "fixed 5%"}, "rate": {0.4: 0.05}})
    for sign, expected in ((1, "holds"), (-1, "does not hold")):
        changed = runs.assign(
            validation=runs["validation"] - sign * runs["epoch"] / 50,
            train_given=runs["train_given"] + sign * runs["rate"],
        )
        assert clam_claims(changed)["verdict"].tolist()[:2] == [expected] * 2


@pytest.mark.parametrize("rows", [0, 10, 40])
def test_the_pages_tables_take_any_number_of_finished_arms(rows, monkeypatch):
    runs = clam_runs(0.56, 0.41, 2.5).assign(hardware="a CPU")[:rows]
    monkeypatch.setattr("study_tables.stored_results", lambda name: runs if "clam" in name else pd.DataFrame())
    tables = {name: make() for name, make in TABLES.items() if name != "frozen_controls"}  # a row for each file
    assert all(len(table) and table.map(type).eq(str).all(axis=None) for table in tables.values())
    assert ("fixed 40%" in tables["clam"].to_numpy()) == (rows == 40)
