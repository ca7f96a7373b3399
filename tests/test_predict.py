"""A picture gives one answer however it arrives, and a model can be handed to other libraries."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from conftest import CPU, picture
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from webvision_nb import UserError, load_classifier, make_ensemble
from webvision_nb.cli import main
from webvision_nb.core.known import fit_prototypes, prototype_sample
from webvision_nb.core.model import save_model
from webvision_nb.core.networks import Architecture, Network
from webvision_nb.core.quick import ByteLinear, for_inference

needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs a CPU with AVX2")


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    """Large enough to be decoded at a reduced size, and with fine grain that would show it."""
    file = tmp_path_factory.mktemp("photo") / "photo.jpg"
    Image.blend(picture(0, (900, 610)), Image.effect_noise((900, 610), 80).convert("RGB"), 0.4).save(file)
    return file


def test_every_form_of_a_picture_gives_one_answer(trained, photo):
    image, classifier = Image.open(photo), load_classifier(trained.folder)
    array = np.asarray(image)
    forms = [image, photo.read_bytes(), io.BytesIO(photo.read_bytes()), array, array / 255, array.transpose(2, 0, 1)]
    forms += [array[None], pil_to_tensor(image), to_tensor(image), to_tensor(image)[None].requires_grad_()]
    expected = classifier.probabilities(photo)
    assert all(np.array_equal(classifier.probabilities(form), expected) for form in forms)
    assert classifier.predict([str(photo), array, np.stack([array] * 2)])["image"].tolist() == [
        str(photo),
        "1",
        "2",
        "3",
    ]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (torch.randn(3, 40, 40, generator=torch.Generator().manual_seed(0)), "do not normalise"),
        (np.full((40, 40, 3), 200.0), "fractions from 0 to 1"),
        (np.full((40, 40), np.nan), "runs from nan"),
        (np.zeros((7, 40, 40), np.uint8), "is no picture"),
        (b"<html>", "not an image"),
        (3, "Cannot classify"),
    ],
)
def test_what_is_no_picture_is_refused(trained, given, problem):
    with pytest.raises(UserError, match=problem):
        load_classifier(trained.folder).predict(given)


def test_onnx_with_the_documented_steps_gives_the_same_answer(trained, photo, tiny, tmp_path):
    classifier, files = load_classifier(trained.folder), [photo, *tiny.manifest["file"][:60]]
    classifier.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    steps, crops = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"]), []
    for image in map(Image.open, files):
        size = [int(steps["resize_short_side"] * side / min(image.size)) for side in image.size]
        left, top = (round((side - steps["centre_crop"]) / 2) for side in size)
        image = image.convert("RGB").resize(size, Image.Resampling[steps["interpolation"].upper()])
        crops.append(image.crop((left, top, left + steps["centre_crop"], top + steps["centre_crop"])))
    chances, known = session.run(["probabilities", "known"], {"images": np.stack(crops)})
    assert np.allclose(chances, classifier.probabilities(files), atol=1e-5)
    assert known.tolist() == classifier.predict(files)["known"].tolist()


def test_the_top_classes_come_in_order(trained, tiny, tmp_path, capsys):
    files, out = tiny.manifest["file"][:5].tolist(), tmp_path / "top.csv"
    for top in ("50", "3"):  # the second takes the first one's place
        assert main(["predict", str(trained.folder), *files, "--top", top, "--out", str(out)]) == 0
    table, chances = pd.read_csv(out), load_classifier(trained.folder).probabilities(files)
    assert " ".join(table) == "image label confidence known label_2 confidence_2 label_3 confidence_3"
    assert np.allclose(table.filter(like="confidence"), -np.sort(-chances)[:, :3], atol=1e-4)
    assert table["label_3"].tolist() == np.take(tiny.classes, np.argsort(-chances)[:, 2]).tolist()
    assert main(["predict", str(trained.folder), *files, "--top", "0", "--out", str(out)]) == 2
    assert main(["predict", str(trained.folder), *files, "--epochs", "3"]) == 2
    assert "--top" in (message := capsys.readouterr().err.splitlines()[-1]) and "--minutes" not in message


def test_a_trained_model_and_its_ensemble_know_their_own_classes(trained, tiny):
    make_ensemble(tiny, [trained], views="ten_lazy", name="known")
    for folder in (trained.folder, tiny.run.folder / "ensembles/known"):
        assert load_classifier(folder).predict(tiny.manifest["file"][tiny.rows("test")])["known"].mean() > 0.9


@pytest.mark.parametrize("count", [15, 60, 3000])
def test_the_threshold_accepts_new_pictures_of_the_classes_at_any_size(count):
    accepted, let_in = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)

        def points(labels, rng=rng):
            return (12 * np.eye(6, 64)[labels] + rng.normal(size=(len(labels), 64))).astype(np.float32)

        prototypes = fit_prototypes(points(np.arange(count) % 3), np.arange(count) % 3)
        for found, first in ((accepted, 0), (let_in, 3)):
            found.append((prototypes.margin(torch.tensor(points(np.arange(300) % 3 + first))) >= 0).float().mean())
    assert 0.95 < np.mean(accepted) < 0.995 and np.mean(let_in) == 0


def test_the_prototypes_rows_follow_the_pictures():
    assert prototype_sample(np.array([1, 0, 1, 1, 0]), np.array([9, 5, 2, 3, 1]), 2).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("name", "size"), [("resnet10t", 64), ("test_vit", 48), ("mobilenetv3_small_050", 64)])
def test_timm_loads_a_single_network_and_gives_the_same_answer(name, size, photo, tmp_path):
    torch.manual_seed(0)
    network = Network(Architecture(name, "paper", size, 1.0, (0.3,) * 3, (0.2,) * 3, interpolation="bicubic"), 3)
    network.classifier.weight.data *= 10
    save_model(tmp_path / "model", network, ["a", "b", "c"], {})
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "out"), "--timm"]) == 0
    theirs = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval()
    inputs = create_transform(**resolve_model_data_config(theirs))(Image.open(photo))
    expected = load_classifier(tmp_path / "model").probabilities(photo)
    assert np.allclose(theirs(inputs[None]).softmax(1).detach(), expected, atol=1e-4) and np.ptp(expected) > 0.01
    assert theirs.pretrained_cfg["label_names"] == ["a", "b", "c"]
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "out"), "--timm"]) == 2


def test_a_network_that_timm_lacks_is_refused(trained, tmp_path):
    with pytest.raises(UserError, match="--small"):
        load_classifier(trained.folder).export_timm(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@needs_avx2
@pytest.mark.parametrize("seed", range(3))
def test_bytes_give_the_product_despite_large_channels(seed):
    torch.manual_seed(seed)
    layer, inputs = torch.nn.Linear(96, 40), torch.randn(2, 50, 96)
    inputs[..., 7] *= 100
    layer.weight.data[:, 7] /= 20
    inputs[0, 0] = 0
    quick = ByteLinear(layer, torch.float32)
    found, expected = quick(inputs), layer(inputs).detach()
    assert (found - expected).norm() < 0.12 * expected.norm() and torch.equal(found[0, 0], expected[0, 0])
    assert torch.equal(quick(inputs[1:]), found[1:])


@needs_avx2
def test_a_network_that_does_not_stand_rounding_is_left_alone(monkeypatch):
    monkeypatch.setattr("webvision_nb.core.quick.WIDE", 0)
    for least, kind in ((0.9, ByteLinear), (1.1, torch.nn.Linear)):
        monkeypatch.setattr("webvision_nb.core.quick.LEAST_COSINE", least)
        network = for_inference(Network(Architecture("test_vit", "paper", 32), 0), CPU, quick=True)
        assert type(network.backbone.blocks[0].mlp.fc1) is kind
