"""Models and ensembles in format 1 must keep opening. Do not update these expectations: write a migration."""

import json

import numpy as np
import pytest
import torch
from conftest import picture
from safetensors.torch import save_file

from webvision_nb import UserError, load_classifier
from webvision_nb.core.networks import NETWORKS, Architecture, Network
from webvision_nb.core.store import digest

LAYOUTS = {
    "seresnext": "e36744eaadf9f25e",
    "seresnext5": "b7ea0cfc6c9b1d5f",
    "octresnet": "0927cd2214730907",
    "res2net": "3a4aea6fb9348bec",
    "seresnet": "f291bbf1ec27eb8a",
    "resnet": "bf480a57b5c5bc08",
    "resnet_deep": "0d2af905783315c9",
    "resnext": "d733f95934f362b9",
    "densenet": "ca6ad08c1c61b791",
}
CONFIG = """{"format": 1, "classes": ["cat", "dog"], "key": "k", "backbone_key": "b", "architecture": {
"model": "seresnext", "scale": "demo", "image_size": 32, "crop_share": 0.875, "mean": [0.5, 0.5, 0.5],
"std": [0.2, 0.2, 0.2], "exponent": 1.6, "stem_pool": false}}"""
ENSEMBLE = """{"format": 1, "classes": ["cat", "dog"], "rule": "probabilities", "weights": [1.0], "views": "ten",
"members": [{"model": "../../outputs/model-1", "key": "k"}]}"""


def layout(name):
    with torch.device("meta"):
        networks = [Network(Architecture(name, scale, 64), 2) for scale in ("demo", "small")]
    return digest([{key: list(value.shape) for key, value in network.state_dict().items()} for network in networks])


@pytest.mark.parametrize("name", LAYOUTS)
def test_saved_weights_still_fit_their_network(name):
    assert name in NETWORKS and layout(name) == LAYOUTS[name]


def test_a_format_1_run_still_predicts(tmp_path):
    files = {"run.json": '{"format": 1}', "latest.json": '["ensembles/e"]', "ensembles/e/ensemble.json": ENSEMBLE}
    for name, text in (files | {"outputs/model-1/config.json": CONFIG}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    weights = Network(Architecture("seresnext", "demo", 32), 2).state_dict()
    weights |= {"classifier.weight": torch.zeros(2, 512), "classifier.bias": torch.tensor([0.0, np.log(3)]).float()}
    save_file(weights, tmp_path / "outputs/model-1/model.safetensors")
    assert load_classifier(tmp_path).predict(picture(0)).iloc[0, 1:].tolist() == ["dog", pytest.approx(0.75)]

    (tmp_path / "outputs/model-1/config.json").write_text(json.dumps(json.loads(CONFIG) | {"format": 99}))
    with pytest.raises(UserError, match="newer"):
        load_classifier(tmp_path)
