import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cleanlab.count import compute_confident_joint
from conftest import CPU, write_crawl
from scipy.special import softmax
from sklearn.metrics import f1_score, roc_auc_score

from webvision_nb import UserError, load_crawl, partial_list, score_arrays, score_crawl, train_model
from webvision_nb.benchmarks.quality import compare_filters
from webvision_nb.core.gold import auroc, signal_table
from webvision_nb.core.sampling import top_k
from webvision_nb.core.store import Run
from webvision_nb.filter import pixels, siglip
from webvision_nb.filter.confusion import confident_joint, confusion_verdict
from webvision_nb.filter.density import density_signal
from webvision_nb.filter.glosses import class_glosses, class_parents, wordnet
from webvision_nb.filter.held_out import held_out, held_out_probabilities
from webvision_nb.filter.rank import prototype_signal
from webvision_nb.filter.text import TEXT_ENCODER, embed


def clouds(seed, count=1500, classes=6, gap=5.0, noise=0.0, off_topic=0.0):
    """Features, given labels, and true classes, where -1 is none."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=count)
    given = np.where(rng.random(count) < noise, (truth + rng.integers(1, classes, count)) % classes, truth)
    truth[rng.random(count) < off_topic] = -1
    width = max(32, classes)
    return gap * np.eye(classes, width)[truth] * (truth >= 0)[:, None] + rng.normal(size=(count, width)), given, truth


@pytest.mark.parametrize("seed", range(5))
def test_confident_joint_is_cleanlabs(seed):
    features, given, _ = clouds(seed, 400, classes=3 + 4 * seed, gap=2, noise=0.3)
    chances = softmax(features[:, : 3 + 4 * seed], axis=1).astype(np.float32)
    ours, _ = confident_joint(top_k(chances), given, chances.shape[1])
    assert np.array_equal(ours.toarray(), compute_confident_joint(given, chances, calibrate=False))


@pytest.mark.parametrize(("noise", "classes"), [(0.05, 6), (0.2, 2), (0.45, 6), (0.2, 40)])
def test_the_share_dropped_follows_the_noise(noise, classes):
    features, given, truth = clouds(1, classes=classes, gap=6, noise=noise)
    scores = score_arrays(given, features=features)
    assert f1_score(given != truth, ~scores["keep"]) > 0.95
    assert scores["score"].mean() == pytest.approx((given == truth).mean(), abs=0.02)
    suggested = scores["suggested_label"].notna()
    assert suggested.sum() > 0.8 * (given != truth).sum()
    assert (scores["suggested_label"][suggested] == truth[suggested]).mean() > 0.97
    assert ((scores["reason"] == "") == scores["keep"]).all()


@pytest.mark.parametrize("gap", [0, 1.5, 3, 6])
def test_clean_data_is_left_alone_however_weak_the_features(gap):
    features, given, _ = clouds(2, gap=gap)
    assert score_arrays(given, features=features)["keep"].mean() > 0.97


@pytest.mark.parametrize("classes", [15, 40])
def test_noise_is_found_in_many_large_and_uneven_classes(classes):
    rng, shares = np.random.default_rng(0), np.geomspace(1, 30, classes)
    truth = rng.choice(classes, 8000, p=shares / shares.sum())
    given = np.where(rng.random(8000) < 0.2, rng.permutation(truth), truth)
    chances = softmax(8 * np.eye(classes)[truth] + rng.normal(size=(8000, classes)), axis=1)
    features = rng.normal(size=(classes, 32))[truth] + rng.normal(size=(8000, 32))
    for evidence in ({"features": features}, {"probabilities": chances}):
        assert f1_score(given != truth, ~score_arrays(given, **evidence)["keep"]) > 0.9


def test_many_clean_classes_with_weak_features_are_left_alone():
    features, given, _ = clouds(2, 4000, classes=100, gap=2.5)
    assert score_arrays(given, features=features)["keep"].mean() > 0.95


def test_off_topic_is_told_from_a_wrong_class():
    features, given, truth = clouds(3, gap=8, noise=0.1, off_topic=0.15)
    verdicts = score_arrays(given, features=features)["verdict"]
    assert (verdicts[truth < 0] == "off-topic").mean() > 0.8
    assert (verdicts[(truth >= 0) & (truth != given)] == "wrong class").mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_useless_signal_does_no_harm_and_a_good_one_helps(seed):
    features, given, truth = clouds(seed, gap=2, noise=0.25)
    rng, right = np.random.default_rng(seed + 10), given == truth
    useless, good = rng.normal(size=len(right)), 1.5 * right + rng.normal(size=len(right))

    def area(**inputs):
        return roc_auc_score(right, score_arrays(given, **inputs)["score"])

    alone = area(features=features)
    assert area(features=features, signals={"a": useless, "b": -good}) > alone - 0.003
    assert area(features=features, signals={"a": useless, "b": good}) > alone + 0.01
    assert (
        area(features=rng.normal(size=features.shape), signals={"b": good, "a": useless})
        > roc_auc_score(right, good) - 0.01
    )


def test_synonyms_are_reported_and_not_dropped():
    features, _, truth = clouds(4)
    names = np.array(["sofa", "b", "c", "d", "e", "f"], object)[truth]
    names[(truth == 0) & (np.arange(len(names)) % 2 == 0)] = "couch"
    scores = score_arrays(names, features=features)
    assert scores.attrs["synonyms"] == [["couch", "sofa"]] and scores["keep"][truth == 0].mean() > 0.95


def test_rare_classes_are_not_mistaken_for_noise():
    features, given, truth = clouds(5, 3000, noise=0.1)
    rows = np.concatenate(
        [np.flatnonzero(given > 1), *(np.flatnonzero((given == c) & (truth == c))[:n] for c, n in ((0, 1), (1, 15)))]
    )
    rows = rows[(truth[rows] > 1) | (given[rows] <= 1)]
    assert score_arrays(given[rows], features=features[rows])["keep"][given[rows] <= 1].sum() >= 15


def test_probabilities_alone_and_bad_arrays():
    features, given, truth = clouds(6, noise=0.2)
    scores = score_arrays(given, probabilities=softmax(features[:, :6], axis=1))
    assert f1_score(given != truth, ~scores["keep"]) > 0.95
    for inputs, message in (
        ({"features": features[1:]}, "has shape"),
        ({"features": features * np.nan}, "NaN"),
        ({"probabilities": features[:, :6]}, "sum to 1"),
        ({}, "Give features"),
    ):
        with pytest.raises(UserError, match=message):
            score_arrays(given, **inputs)


def test_density_and_prototype_prefer_typical_rows():
    features, given, truth = clouds(7, off_topic=0.25)
    features, right = pixels.centred(features), truth >= 0
    density, subsets = density_signal(features, given)
    assert (subsets[right] == 0).mean() > 0.5 and (subsets[~right] == 0).mean() < 0.1
    assert np.all(np.diff([density[subsets == n].mean() for n in range(3)]) < 0)
    rank = right + np.random.default_rng(0).normal(size=len(right))
    assert roc_auc_score(right, prototype_signal(features, given, rank)) > 0.95


def test_5000_classes_need_no_dense_table():
    rng, labels = np.random.default_rng(0), np.arange(50_000) // 10
    features = pixels.centred(rng.normal(size=(5000, 16))[labels] + rng.normal(0, 0.2, (50_000, 16)))
    tracemalloc.start()
    predicted = held_out_probabilities(held_out(features, labels, 5000, np.arange(50_000)), labels)
    passed, _ = confusion_verdict(predicted, labels, 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert passed.mean() > 0.95 and peak < 50_000 * 5000 * 4 / 2


def test_approximate_neighbours_are_mostly_the_exact_ones(monkeypatch):
    features = pixels.centred(clouds(8, 5000)[0])
    exact = pixels.nearest(features, 10)[1]
    monkeypatch.setattr(pixels, "EXACT_UP_TO", 100)
    assert (pixels.nearest(features, 10)[1][:, :, None] == exact[:, None]).any(2).mean() > 0.8


def test_auroc_is_scikit_learns():
    rng = np.random.default_rng(0)
    values, labels, right = rng.integers(5, size=300), rng.integers(3, size=300), rng.random(300) < 0.6
    expected = np.mean([roc_auc_score(right[labels == c], values[labels == c]) for c in range(3)])
    assert auroc(values, labels, np.where(right, "right", "wrong")) == pytest.approx(expected)


def test_embeddings_are_sentence_transformers(tiny, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    texts = ["a dog", "", "a long story about a cat " * 60, "a dog", "Größe"]
    model = SentenceTransformer(TEXT_ENCODER, device="cpu")
    model.max_seq_length = 128
    expected = model.encode(texts)
    assert np.allclose(embed(tiny.run, texts, TEXT_ENCODER, CPU)[:], expected, atol=3e-3)  # perhaps in bfloat16
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    assert np.allclose(embed(Run(tmp_path), texts, TEXT_ENCODER, CPU)[:], expected, atol=1e-5)


def test_glosses_come_from_the_best_source(tiny):
    if wordnet() is None:
        pytest.skip("needs a WordNet corpus")
    labels, wnids = ["own", "n01440764", "dusk", "bass", "zxqv"], ["n01440764", "", "n15167027", "", ""]
    found = class_glosses(pd.DataFrame({"label": labels, "wnid": wnids, "gloss": ["mine", "", "", "", ""]}))
    assert found["source"].str.split().str[0].tolist() == ["classes.csv", "WordNet", "WordNet", "guessed", "name"]
    assert found["name"][1] == "tench" and "after sunset" in found["gloss"][2] and "range" not in found["gloss"][3]
    parents = dict(zip(tiny.classes, class_parents(tiny), strict=True))
    assert set(parents["sandal"]) & set(parents["sneaker"])
    with pytest.raises(UserError, match="not a WordNet"):
        class_glosses(pd.DataFrame({"label": ["dog"], "wnid": ["2084071"], "gloss": ""}))


@pytest.mark.parametrize(
    "signal", ["text", "tfidf", "rank", "prototype", "density", "confusion", "coarse", "graph", "probe"]
)
def test_each_signal_works_alone(tiny, signal):
    scores = score_crawl(tiny, signal, preset="demo", name=signal)
    assert signal_table(tiny, scores).set_index("signal")["auroc"]["score"] > 0.6
    assert scores.groupby("label")["keep"].any().all() and scores["weight"].between(0, 1).all()
    assert scores["weight"].nunique() > 1 and (tiny.run.folder / f"scores/{signal}.parquet").exists()


def test_features_can_come_from_a_model_of_the_run(tiny, trained):
    scores = score_crawl(tiny, "coarse,probe", encoder="base", name="own")
    assert signal_table(tiny, scores).set_index("signal")["auroc"]["score"] > 0.8


def test_partial_lists_cut_within_classes_and_missing_text_is_neutral(tiny):
    scores = score_crawl(tiny, "text", name="text")
    sound, missing = tiny.training["fault"] == "", scores["text"].isna()
    for rule, share in (("8.5M", 0.53), ("33%", 0.33), ("22%", 0.22)):
        kept = pd.Series(partial_list(scores, rule))
        assert np.allclose(kept[sound].groupby(scores["label"]).mean(), share, atol=0.03) and not kept[~sound].any()
    assert partial_list(scores, "53%", by="text")[missing & sound].mean() == pytest.approx(0.53, abs=0.15)
    assert np.array_equal(partial_list(scores, ">0.3", by="text"), sound & (missing | (scores["text"] > 0.3)))


def test_neither_gold_nor_held_out_test_labels_steer_the_scores(tiny, tmp_path):
    crawl = load_crawl(tiny.training.assign(image=tiny.training["file"])[["image", "label", "title"]], tmp_path / "a")
    held = crawl.manifest["use"] == "test"
    changed = crawl.manifest.assign(label=crawl.manifest["label"].mask(held, "bag"))
    other = replace(crawl, manifest=changed, folder=tmp_path / "other")
    first, second = (score_crawl(one, "tfidf,probe,graph", preset="demo") for one in (crawl, other))
    used = crawl.manifest["use"] == "train"
    assert held.any() and first["score"].notna().all() and not first["score"][held].equals(second["score"][held])
    pd.testing.assert_frame_equal(first[used], second[used])


def test_a_table_without_images_is_scored_but_not_trained(tiny_data, tmp_path):
    (tmp_path / "train.csv").write_bytes((tiny_data / "train.csv").read_bytes())
    crawl = load_crawl(tmp_path, tmp_path / "run")
    assert score_crawl(crawl).attrs["signals"] == ["text", "tfidf", "rank"]
    with pytest.raises(UserError, match="needs images"):
        score_crawl(crawl, "graph")
    with pytest.raises(UserError, match="none is on disk"):
        train_model(crawl)


def test_text_that_says_nothing_is_ignored(tmp_path):
    rng = np.random.default_rng(0)
    write_crawl(tmp_path, ["cat", "dog"] * 60, title=rng.choice(["cat", "dog", "sky"], 120), rank=np.arange(120))
    assert list(score_crawl(load_crawl(tmp_path, tmp_path / "run"), "tfidf,rank").attrs["trust"]) == ["rank"]


def test_the_peer_comparison_runs(tiny):
    table = compare_filters(replace(tiny, simulated=True)).set_index("method")
    assert (table["auroc_low"] < table["auroc"]).all() and table.loc["cleanlab", "auroc"] > 0.7


def test_siglip_catches_a_class_of_the_wrong_sense(real_data, tmp_path):
    """Most "cranes" are cars here, standing in for machines, so the pixels alone side with them."""
    gold = pd.read_csv(real_data / "flickr10/test.csv").groupby("label")
    parts = [
        ("dog", "dog", 8),
        ("flower", "flower", 8),
        ("food", "food", 8),
        ("car", "crane", 14),
        ("bird", "crane", 6),
    ]
    table = pd.concat([gold.get_group(truth)[:count].assign(truth=truth, label=label) for truth, label, count in parts])
    classes = pd.read_csv(real_data / "flickr10/classes.csv").replace({"label": {"bird": "crane"}})
    classes.to_csv(tmp_path / "classes.csv", index=False)
    crawl = load_crawl(table.assign(image=f"{real_data}/flickr10/" + table["image"]), tmp_path / "run", root=tmp_path)
    _, overrule, doubted = siglip.siglip_signal(crawl, np.arange(len(table)), class_glosses(crawl.class_table), 0, CPU)
    assert doubted == ["crane"] and np.isnan(overrule[:24]).all()
    assert (overrule[24:38] < 0).mean() > 0.8 and (overrule[38:] > 0).mean() > 0.6


def test_on_real_captions_the_score_beats_rank(real_data, tmp_path):
    crawl = load_crawl(real_data / "landmarks", tmp_path)
    found = signal_table(crawl, score_crawl(crawl, "tfidf,rank")).set_index("signal")["auroc"]
    assert found["score"] > 0.72 > found["rank"] > 0.58
