"""The pretrained encoders against their makers' code, and models that stand on two of them."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from conftest import CPU, picture, write_crawl
from PIL import Image
from sklearn.preprocessing import normalize
from torchvision.transforms import functional as vision

from webvision_nb import UserError, load_classifier, load_crawl, make_ensemble, run_recipe
from webvision_nb.core import encoders
from webvision_nb.core.encoders import DINO, SIGLIP, encoder_architecture
from webvision_nb.core.inference import features, sentence_features
from webvision_nb.core.networks import Architecture, Network
from webvision_nb.core.quick import for_inference
from webvision_nb.filter.pictures import Estimated, worth_seeing

COLOURS = {"red": (220, 20, 20), "green": (20, 170, 40), "blue": (20, 40, 220)}


def tinted(seed, colour):
    return Image.blend(picture(seed), Image.new("RGB", (48, 40), COLOURS[colour]), 0.8)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Eight pictures of each colour, and a ninth red one that is filed under blue."""
    root = tmp_path_factory.mktemp("colours")
    table = write_crawl(root / "data", [*COLOURS] * 8 + ["blue"])
    for number, colour in enumerate([*COLOURS] * 8 + ["red"]):
        tinted(number, colour).save(root / "data" / table["image"][number])
    crawl = load_crawl(root / "data", root / "run")
    return crawl, run_recipe(crawl, image_size=56, device="cpu")


def test_siglip_gives_what_transformers_does(colours):
    from transformers import AutoModel, AutoProcessor

    crawl, texts = colours[0], ["A photo of a Grey Heron.", "red"]
    shared = encoder_architecture(crawl, [SIGLIP, DINO], 56)
    inputs = AutoProcessor.from_pretrained(SIGLIP)(
        text=[text.lower() for text in texts],
        images=[Image.open(file) for file in crawl.manifest["file"][:2]],
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(SIGLIP)(**inputs)
    images = normalize(features(crawl, shared.encoders[0], np.arange(2), CPU)[:])
    sentences = sentence_features(crawl.run, shared.encoders[0], texts, CPU)
    network = for_inference(Network(shared.encoders[0], 0, pretrained=True), CPU, quick=False)
    with torch.no_grad():
        exact = normalize(network(inputs["pixel_values"]))
    assert np.allclose(exact, theirs.image_embeds, atol=1e-4)
    # Nearly blank pictures are the worst case for rounding, and a CPU without VNNI has only 7 bits.
    has_vnni = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))
    assert (images * exact).sum(axis=1).min() > (0.99 if has_vnni else 0.96)
    assert (sentences * theirs.text_embeds.numpy()).sum(axis=1).min() > 0.999  # perhaps in bfloat16


def test_the_default_cleans_cross_validates_and_learns_from_every_other_row(colours):
    crawl, result = colours
    assert result.cleaned["action"][:24].eq("kept").all() and result.cleaned["action"][24] != "kept"
    metrics = json.loads((result.folder / "metrics.json").read_text())
    assert metrics["cross_validated"] and metrics["rows"] == 25 and metrics["top1"] == 24 / 25
    learnt = pd.read_parquet(result.folder / "lesson.parquet")["row"]
    assert learnt.tolist() == result.cleaned.index[result.cleaned["action"] != "dropped"].tolist()
    assert "class names alone" in result.candidates["candidate"].tolist()
    with pytest.raises(UserError, match="learnt from every row"):
        make_ensemble(crawl, "recipe")


def test_encoders_are_stored_once_and_a_model_stands_alone(colours, tmp_path):
    crawl, first = colours
    (tmp_path / "mine.csv").write_text("image,decision\nimg/0.png,drop\n")
    second = run_recipe(crawl, image_size=56, device="cpu", overrules=tmp_path / "mine.csv", name="second")
    (crawl.run.folder / "overrules.csv").unlink()
    large = [path.stat() for path in crawl.run.folder.rglob("*.safetensors") if path.stat().st_size > 1e6]
    assert len(large) == 10 and len({found.st_ino for found in large}) == 2

    shutil.copytree(second.folder, tmp_path / "alone")
    classifier, new = load_classifier(tmp_path / "alone", "cpu"), [tinted(100, colour) for colour in COLOURS]
    chances = classifier.probabilities(new)
    assert np.take(classifier.classes, chances.argmax(axis=1)).tolist() == list(COLOURS)
    classifier.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    whole, centre = steps["views"]
    by_hand = np.zeros((3, steps["height"], steps["width"], 3), np.uint8)
    for canvas, image in zip(by_hand, new, strict=True):
        canvas[:224] = image.resize(whole["resize"], Image.Resampling[whole["interpolation"].upper()])
        short = vision.resize(image, centre["resize_short_side"], vision.InterpolationMode(centre["interpolation"]))
        canvas[centre["top"] :, centre["left"] :][:56, :56] = vision.center_crop(short, centre["centre_crop"])
    assert np.abs(by_hand.astype(int) - classifier.preprocess(new)).max() <= 2
    assert np.allclose(session.run(None, {"images": classifier.preprocess(new)})[0], chances, atol=1e-4)
    assert np.allclose(session.run(None, {"images": by_hand})[0], chances, atol=0.01)
    shutil.rmtree(tmp_path)  # a gigabyte


def test_another_revision_does_not_reuse_the_features(tmp_path, monkeypatch):
    write_crawl(tmp_path / "data", ["a", "b"] * 2)
    crawl, create, asked = load_crawl(tmp_path / "data", tmp_path / "run"), timm.create_model, []

    def untrained(name, pretrained, pretrained_cfg_overlay, **options):
        asked.append(pretrained_cfg_overlay["hf_hub_id"])
        return create(name, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    for revision in ("one", "two", "one"):
        monkeypatch.setattr(encoders, "try_to_load_from_cache", lambda *_, at=revision: f"snapshots/{at}/file")
        monkeypatch.setattr(encoders.try_to_load_from_cache, "__module__", "huggingface_hub")
        features(crawl, "test_resnet", np.arange(4), CPU)
    assert [name.partition("@")[2] for name in asked] == ["one", "two"]


def test_a_network_with_several_branches_builds():
    assert Network(Architecture("crossvit_tiny_240", "paper", 240), 2)(torch.zeros(1, 3, 240, 240)).shape == (1, 2)


@pytest.mark.parametrize("seed", range(3))
def test_the_sample_follows_the_pictures_and_covers_every_class(seed):
    rng = np.random.default_rng(seed)
    labels, order, scores = rng.choice(4, 200, p=[0.7, 0.2, 0.07, 0.03]), rng.permutation(200), rng.random(200)
    chosen, shuffle = worth_seeing(labels, order, scores, 40), rng.permutation(200)
    assert set(shuffle[worth_seeing(labels[shuffle], order[shuffle], scores[shuffle], 40)]) == set(chosen)
    assert (np.bincount(labels[chosen]) >= np.bincount(labels).clip(max=5)).all()
    assert set(np.argsort(np.abs(scores - 0.5))[:20]) <= set(chosen)


def test_features_that_were_not_computed_are_estimated():
    rng = np.random.default_rng(0)
    cheap = normalize(rng.normal(size=(300, 8))).astype(np.float32)
    dear, seen = cheap @ np.linalg.qr(rng.normal(size=(12, 8)))[0].T, np.arange(0, 300, 3)
    found = Estimated(dear[seen], seen, cheap)
    assert np.allclose(found[seen], dear[seen], atol=1e-6) and np.allclose(found[:], dear, atol=0.02)
