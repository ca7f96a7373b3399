from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, QUICK
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score
from torch import nn

from webvision_nb import UserError, distill_model, finetune_model, load_crawl, refit_classifier, train_model
from webvision_nb.core.loop import Schedule, fit, make_optimiser, rate_factor
from webvision_nb.core.losses import summed_loss
from webvision_nb.core.metrics import accuracy, label_ranks
from webvision_nb.core.sampling import Sampler, Targets, curriculum_chances, row_chances, top_k
from webvision_nb.core.store import read_json
from webvision_nb.train.blend import sibling_matrix, spread_to_siblings
from webvision_nb.train.training_set import choose_training_set

RNG = np.random.default_rng(0)
LOGITS, LABELS, ROWS = torch.tensor(RNG.normal(size=(40, 7))).float(), np.arange(40) % 7, np.arange(40)


def test_losses_agree_with_torch():
    weights, labels = RNG.random(40), torch.tensor(LABELS)
    each = F.cross_entropy(LOGITS, labels, label_smoothing=0.1 * 7 / 6, reduction="none")
    ours = summed_loss(LOGITS, Targets(LABELS, 7, weights).dense(ROWS, 0.1, CPU), "ce")
    assert ours.item() == pytest.approx((each.numpy() * weights).sum(), rel=1e-5)
    each = F.binary_cross_entropy_with_logits(LOGITS, F.one_hot(labels).float(), reduction="none").sum(1)
    ours = summed_loss(LOGITS, Targets(LABELS, 7, weights).dense(ROWS, 0, CPU), "bce")
    assert ours.item() == pytest.approx((each.numpy() * weights).sum(), rel=1e-5)


def test_distillation_targets():
    chances = LOGITS.softmax(1).numpy()
    for share in (0, 0.3, 1):
        targets = Targets(LABELS, 7, teacher=top_k(chances), label_share=share).dense(ROWS, 0, CPU)
        assert np.allclose(targets, share * np.eye(7)[LABELS] + (1 - share) * chances, atol=1e-6)
    parents = [["a"], ["a"], ["a"], [], ["b"], ["b"], ["c"]]
    assert np.allclose(spread_to_siblings(top_k(chances), sibling_matrix(parents, 0)).of(LABELS), chances[ROWS, LABELS])
    assert np.allclose(sibling_matrix(parents, 0.4).toarray()[0], np.array([1, 0.2, 0.2, 0, 0, 0, 0]) / 1.4)


def test_the_schedule_is_torchs_cosine_after_a_linear_rise():
    optimiser = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 90)
    assert [rate_factor(step, 100, 0.1) for step in (0, 4, 9)] == [0.1, 0.5, 1]
    for step in range(10, 100):
        assert rate_factor(step, 100, 0.1) == pytest.approx(cosine.get_last_lr()[0])
        optimiser.step()
        cosine.step()


def test_biases_and_norms_do_not_decay():
    groups = make_optimiser(nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)), Schedule(1, 8, 0.1)).param_groups
    assert {group["weight_decay"]: len(group["params"]) for group in groups} == {1e-4: 1, 0: 3}


def test_samplers_draw_with_the_stated_chances():
    labels, quality = np.repeat([0, 1], [3000, 1000]), np.tile([1.0, 3.0], 2000)
    drawn = Sampler(4000, (row_chances(labels, "quality", quality),)).epoch(0, np.random.default_rng(0))
    assert labels[drawn].mean() == pytest.approx(0.5, abs=0.03) and (drawn % 2).mean() == pytest.approx(0.75, abs=0.03)
    subsets = np.arange(4000) % 3
    sampler = Sampler(4000, curriculum_chances(labels, subsets))
    for done, mix in ((0, [1, 0, 0]), (0.5, [0.5, 0.5, 0]), (0.9, [0.5, 0.25, 0.25])):
        assert np.allclose(np.bincount(subsets[sampler.epoch(done, RNG)], minlength=3) / 4000, mix, atol=0.03)


def test_sampling_goes_past_torchs_limit():
    chances = np.zeros(2**24 + 10)
    chances[-1] = 1
    assert Sampler(5, (chances,)).epoch(0, RNG).tolist() == [2**24 + 9] * 5


def test_accuracy_agrees_with_scikit_learn():
    found = accuracy(label_ranks(LOGITS.numpy(), LABELS), LABELS)
    assert found["top5"] == pytest.approx(top_k_accuracy_score(LABELS, LOGITS, k=5))
    assert found["top1_class"] == pytest.approx(balanced_accuracy_score(LABELS, LOGITS.argmax(1)))


def fit_line(tmp_path, network=None, **changes):
    torch.manual_seed(0)
    network, schedule = network or nn.Linear(7, 7), replace(Schedule(2, 10, 0.1, low_precision=False), **changes)
    inputs = lambda steps, size: (LOGITS[rows] for rows, _ in steps)  # noqa: E731
    fit(network, inputs, Targets(LABELS, 7), Sampler(40), schedule, CPU, tmp_path / "checkpoint.pt", lambda epoch: {})
    return network


def test_accumulation_keeps_the_effective_batch(tmp_path):
    whole = fit_line(tmp_path).weight
    assert torch.allclose(whole, fit_line(tmp_path, accumulate=3).weight, atol=1e-6)
    assert not torch.allclose(whole, fit_line(tmp_path, batch_size=4).weight, atol=1e-3)


def test_a_nan_loss_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="NaN.*learning_rate"):
        fit_line(tmp_path, learning_rate=1e30)


def test_running_out_of_memory_names_the_settings(tmp_path):
    class Greedy(nn.Linear):
        def forward(self, inputs):
            raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="accumulate.*batch_size"):
        fit_line(tmp_path, Greedy(7, 7))


def test_training_learns_and_records_how(trained):
    assert trained.metrics["top1"] > 0.4 and len(trained.history) == 6 and len(trained.snapshots) == 1
    record = read_json(trained.folder / "record.json")
    assert record["settings"]["schedule"]["seed"] == 0 and record["versions"]["torch"] and record["manifest"]


def test_one_seed_gives_one_model_whatever_the_test_labels(tiny_data, tiny, tmp_path):
    manifest = tiny.manifest.assign(image=tiny.manifest["file"])
    test = manifest["split"] == "test"
    manifest.loc[test, "label"] = np.roll(manifest["label"][test], 1)
    (tmp_path / "classes.csv").write_bytes((tiny_data / "classes.csv").read_bytes())
    crawls = [
        load_crawl(tiny_data, tmp_path / "a"),
        load_crawl(manifest[["image", "label", "split"]], tmp_path / "b", root=tmp_path),
    ]
    first, again, relabelled, reseeded = (
        train_model(crawl, "resnet", epochs=1, seed=seed, **QUICK)
        for crawl, seed in ((tiny, 0), (crawls[0], 0), (crawls[1], 0), (crawls[0], 1))
    )
    assert first.key == again.key == relabelled.key != reseeded.key and first.metrics == again.metrics


def test_phase_2_enlarges_and_reads_no_label(tiny, trained):
    model = finetune_model(tiny, trained, publish=False)
    assert model.architecture.image_size == 40 and model.backbone_key != trained.backbone_key
    scrambled = replace(
        tiny, manifest=tiny.manifest.assign(label=tiny.manifest["label"].mask(tiny.manifest["split"] == "train", "bag"))
    )
    assert finetune_model(scrambled, trained, publish=False).folder == model.folder
    assert finetune_model(tiny, trained, denoise="soft", publish=False).key != model.key


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_phase_3_changes_only_the_classifier(tiny, trained, loss):
    model = refit_classifier(tiny, trained, rows="full", loss=loss, publish=False)
    before, after = trained.weights(), model.weights()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "classifier.weight",
        "classifier.bias",
    }
    assert model.metrics["top1"] > trained.metrics["top1"] - 0.1


def test_a_student_that_trusts_only_labels_is_plain_training(tiny, trained):
    options = {"epochs": 1, "publish": False, **QUICK}
    plain = train_model(tiny, "resnet", **options).key
    assert distill_model(tiny, [trained], "resnet", label_share=1, **options).key == plain
    assert distill_model(tiny, "base", "resnet", **options).key != plain


def test_lessons_refuse_what_does_not_line_up(tiny):
    with pytest.raises(UserError, match="one entry for each"):
        choose_training_set(tiny, weights=np.ones(3))
    with pytest.raises(UserError, match="other rows"):
        choose_training_set(tiny, "keep", scores=tiny.training[::-1])
    with pytest.raises(UserError, match="Did you mean 'epochs'"):
        train_model(tiny, epohcs=1)
