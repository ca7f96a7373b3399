from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import CPU, write_crawl
from sklearn.metrics import roc_auc_score

from webvision_nb import UserError, load_crawl, partial_list, score_crawl, train_model
from webvision_nb.benchmarks.quality import Peers, compare_filters
from webvision_nb.core.gold import auroc, read_gold, signal_table
from webvision_nb.core.store import Run
from webvision_nb.filter.glosses import class_glosses, class_parents, wordnet
from webvision_nb.filter.text import TEXT_ENCODER, embed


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
    table = compare_filters(Peers(replace(tiny, simulated=True), CPU)).set_index("method")
    methods = table.loc[["webvision_nb", "cleanlab", "MiniLM cosine alone"]]
    assert (methods["auroc_low"] < methods["auroc"]).all() and table.loc["cleanlab", "auroc"] > 0.7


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
    scores = score_crawl(crawl)
    assert scores.attrs["doubted"] == ["crane"] and "wrong sense" not in set(scores["verdict"][:24])
    assert (scores["verdict"][24:38] == "wrong sense").mean() > 0.8 and scores["keep"][38:].mean() > 0.6


def test_on_real_captions_the_score_beats_rank(real_data, tmp_path):
    crawl = load_crawl(real_data / "landmarks", tmp_path)
    found = signal_table(crawl, score_crawl(crawl, "tfidf,rank")).set_index("signal")["auroc"]
    assert found["score"] > 0.72 > found["rank"] > 0.58


def test_gold_follows_a_label_that_is_respelt_or_merged(tmp_path):
    table = write_crawl(tmp_path / "data", ["auto", "auto", "car", "ship", "ship"])
    (tmp_path / "data/classes.csv").write_text("label,merge_into\nauto,car\n")
    gold = table.assign(
        label=["auto", "auto", "car", "SHIP", "ship"], verdict=["right", "wrong", "wrong", "Wrong", "right"]
    )
    gold.to_csv(tmp_path / "data/gold.csv", index=False)
    verdicts = read_gold(load_crawl(tmp_path / "data", tmp_path / "run"))
    assert verdicts.tolist() == ["right", "unclear", "wrong", "wrong", "right"]
