"""The four teams' entries, their controls, and what is held out from what."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import CPU, QUICK
from scipy import stats
from scipy.special import expit, softmax

from webvision_nb import UserError, load_crawl, refit_classifier, run_challenge
from webvision_nb.challenge.challenge import (
    plan_challenge,
    select_entries,
    summarise_ingredients,
    summarise_leaderboard,
)
from webvision_nb.challenge.engine import Engine, lacking_signals, needed_models, passes_confusion, predict_by_fold
from webvision_nb.challenge.entries import BALANCED, FOLDS, INGREDIENTS, MEMBERS
from webvision_nb.challenge.findings import network_gains
from webvision_nb.challenge.frozen import FROZEN_METHODS
from webvision_nb.core.inference import features, likeliest
from webvision_nb.core.presets import Options
from webvision_nb.core.sampling import top_k


def test_all_sixteen_entries_run_and_each_member_trains_once(tiny, capsys, tmp_path):
    planned = plan_challenge(tiny, epochs=1, **QUICK)
    outcome = run_challenge(tiny, epochs=1, results=tmp_path / "results.csv", **QUICK)
    assert outcome.leaderboard["team"].value_counts().to_dict() == {
        "bigvideo": 5,
        "huaweicloud": 5,
        "y_y": 5,
        "pci": 1,
        "control": 3,
    }
    assert outcome.ingredients["gain"].notna().all()
    # Every method of the findings' figure, but our own two, is found in the stored table.
    drawn = network_gains(pd.read_csv(tmp_path / "results.csv")).set_index("method")["gain"]
    assert drawn.notna().all() and drawn.index.tolist() == list(FROZEN_METHODS)[:-2]
    added = outcome.ingredients.set_index("ingredient")["gain"]
    assert drawn["natural sampling"] == pytest.approx(-added["balanced sampling"], abs=1e-4)
    assert drawn["confusion cleaning"] == pytest.approx(added["confusion cleaning"], abs=1e-4)
    trained = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert len(trained) == len(set(trained)) and set(trained) <= set(planned["model"])
    assert len(trained) > len(planned) - 4  # other tests may have trained the very same model
    run_challenge(tiny, "y_y", 5, epochs=1, **QUICK)
    assert "Training" not in capsys.readouterr().out


def test_entries_name_the_signals_that_the_data_lacks(tiny):
    bare = replace(tiny, manifest=tiny.manifest.assign(rank=np.nan, title="", description="", tags=""))
    assert lacking_signals(bare, "huaweicloud/1") == ["rank", "text"] and lacking_signals(bare, "pci/1") == []
    assert Engine(bare, Options(preset="paper")).cleaning.rows("text 53%") == "official"
    assert select_entries("all", 2) == ["bigvideo/2", "huaweicloud/2", "y_y/2"]
    with pytest.raises(UserError, match="Did you mean 'bigvideo'"):
        select_entries("bigvido")


def test_confusion_cleaning_asks_only_models_that_never_saw_the_picture(tiny):
    engine = Engine(tiny, Options(epochs=1, **QUICK))
    models, groups = [engine.model(name) for name in FOLDS], tiny.training["group"].to_numpy()
    rows, predicted = predict_by_fold(tiny, models, CPU)
    assert sorted(rows) == sorted(tiny.rows("train")) and len(set(groups[rows])) < len(rows)
    unseen_by = np.zeros(len(rows), int)
    for model in models:
        unseen = ~np.isin(groups[rows], groups[pd.read_parquet(model.folder / "lesson.parquet")["row"]])
        assert np.array_equal(predicted.chances[unseen], likeliest(tiny, [model], rows[unseen], CPU).chances)
        unseen_by += unseen
    assert set(unseen_by) == {1}
    assert np.array_equal(engine.cleaning.rows("confusion"), passes_confusion(tiny, rows, predicted))
    assert needed_models("confusion") == [*FOLDS, "confusion"] and set(engine.made) == set(FOLDS)


def test_confusion_cleaning_drops_contradicted_rows_but_never_a_whole_class(tiny):
    rows = np.flatnonzero((tiny.training["use"] == "train") & (tiny.training["fault"] == ""))
    labels, classes = tiny.labels[rows], len(tiny.classes)
    guesses = np.where(labels == 0, 1, labels)
    chances = 0.99 * np.eye(classes)[guesses] + 0.01 / classes
    passed = passes_confusion(tiny, rows, top_k(chances))[rows]
    assert passed[labels != 0].all() and 0 < passed[labels == 0].mean() < 0.15


def test_cleaning_is_measured_against_a_control_that_is_balanced_too():
    cleaners = [pair for name, pair in INGREDIENTS.items() if any(w in name for w in ("cleaning", "filter", "weights"))]
    assert len(cleaners) == 5
    for result, control in cleaners:
        assert replace(MEMBERS[result], rows="full", weights="none") == replace(MEMBERS[control], snapshots=0)
        assert control == BALANCED


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_phase_3_does_not_inherit_label_smoothing(tiny, trained, loss):
    """With a free bias, the fit ends where each class's mean probability is its mean target. Smoothing by 0.1 would
    give the classes that have no rows a hundredth each."""
    assert trained.config["backbone_schedule"]["smoothing"] == 0.1
    two_classes = tiny.labels[: len(tiny.training)] < 2
    refit = refit_classifier(tiny, trained, rows=two_classes, loss=loss, publish=False, device="cpu")
    rows = pd.read_parquet(refit.folder / "lesson.parquet")["row"].to_numpy()
    weight, bias = refit.last_layer()
    logits = features(tiny, refit, rows, CPU)[:] @ weight.T + bias
    chances = softmax(logits, axis=1) if loss == "ce" else expit(logits)
    assert chances[:, 2:].mean() < 0.001


def test_seeds_carry_on_from_the_table_and_entries_are_set_against_the_balanced_control(
    tiny, tiny_data, tmp_path, capsys
):
    settings = {"seeds": 2, "results": tmp_path / "results.csv", "epochs": 1, **QUICK}
    board = run_challenge(tiny, "pci", **settings).leaderboard
    capsys.readouterr()
    again = run_challenge(load_crawl(tiny_data, tmp_path / "run"), "pci", **settings).leaderboard
    assert "Training" not in capsys.readouterr().out
    pd.testing.assert_frame_equal(board, again, atol=1e-5)
    top1 = board.pivot(index="seed", columns="entry", values="top1_class")
    summary = summarise_leaderboard(board).set_index("entry")
    assert top1.loc[0].tolist() != top1.loc[1].tolist() and set(summary["seeds"]) == {2}
    assert summary["gain"]["pci 1"] == pytest.approx((top1["1"] - top1["balanced"]).mean())


def test_an_ingredients_interval_is_over_its_seeds():
    gains = {"steady": [0.02, 0.025, 0.03], "lucky": [0.06, 0.0, 0.01], "once": [0.2], "absent": [np.nan]}
    rows = [(name, "plain", gain, "the crawl has no rank") for name in gains for gain in gains[name]]
    summary = summarise_ingredients(pd.DataFrame(rows, columns=["ingredient", "against", "gain", "note"]))
    assert summary["verdict"].tolist() == ["helps", "inconclusive", "inconclusive", "the crawl has no rank"]
    assert summary.loc[0, ["low", "high"]].tolist() == pytest.approx(
        stats.ttest_1samp(gains["steady"], 0).confidence_interval()
    )
