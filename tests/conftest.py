import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from webvision_nb import load_crawl, train_model
from webvision_nb.data.demo import simulate

CPU = torch.device("cpu")
QUICK = {"preset": "demo", "device": "cpu"}


def picture(seed, size=(48, 40)):
    """A smooth random picture, unlike that of any other seed."""
    blobs = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def write_crawl(root, labels, **columns):
    """A train.csv with one picture for each label given."""
    (root / "img").mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame({"image": [f"img/{n}.png" for n in range(len(labels))], "label": labels, **columns})
    for number, name in enumerate(table["image"]):
        picture(number).save(root / name)
    table.to_csv(root / "train.csv", index=False)
    return table


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    simulate(folder, 720)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_data, tmp_path_factory):
    return load_crawl(tiny_data, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def trained(tiny):
    return train_model(tiny, "resnet", epochs=6, batch_size=32, snapshots=1, name="base", **QUICK)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("WEBVISION_TEST_DATA"):
        pytest.skip("needs real data: set WEBVISION_TEST_DATA")
    return Path(os.environ["WEBVISION_TEST_DATA"])
