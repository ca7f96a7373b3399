"""A miniature of every layout gives the same manifest."""

import io
import json
import os
import pickle
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import picture

from webvision_nb import UserError, load_crawl
from webvision_nb.core.images import open_image
from webvision_nb.data.cifar import CIFAR_CLASSES
from webvision_nb.data.webvision import read_synsets

NAMES = ["bird", "cat", "dog"]


def jpeg(seed):
    file = io.BytesIO()
    picture(seed).save(file, "JPEG")
    return file.getvalue()


ROWS = pd.DataFrame({"n": range(24), "split": ["train"] * 18 + ["val"] * 6})
ROWS["class"] = ROWS["n"] % 3
ROWS["label"], ROWS["bytes"] = np.take(NAMES, ROWS["class"]), ROWS["n"].map(jpeg)
ROWS["caption"] = [f"my {r.label}, photo {r.n}" * (r.split == "train") for r in ROWS.itertuples()]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def loose(root):
    for row in ROWS.itertuples():
        put(root / f"pics/{row.n}.jpg", row.bytes)
    return ROWS.assign(image=[f"pics/{n}.jpg" for n in ROWS["n"]])[["image", "label", "caption", "split"]]


def tables(root, suffix):
    for split, part in loose(root).groupby("split"):
        part, path = part.drop(columns="split").rename(columns={"image": "file_name"}), root / f"{split}.{suffix}"
        if suffix == "parquet":
            part.to_parquet(path)
        elif suffix == "jsonl":
            part.to_json(path, orient="records", lines=True)
        else:
            part.to_csv(path, sep="\t" if suffix == "tsv" else ",", index=False)
    return {"data": root}


def named_columns(root):
    loose(root).rename(columns={"image": "Photo", "label": "Breed"}).to_csv(root / "pets.csv", index=False)
    return {"data": root / "pets.csv", "columns": "image=Photo,label=Breed"}


def frame(root):
    return {"data": loose(root), "root": root}


def unlabelled(root):
    table = loose(root)
    table[:18].drop(columns="label").to_csv(root / "train.csv", index=False)
    table[18:].to_csv(root / "val.csv", index=False)
    put(root / "classes.csv", "label\n" + "\n".join(NAMES))
    return {"data": root}


def folders(root):
    for row in ROWS.itertuples():
        stem = f"{row.split}/{row.label}/{row.n}"
        put(root / f"{stem}.jpg", row.bytes)
        put(
            root / f"{stem}.{'txt' if row.n % 2 else 'json'}",
            row.caption if row.n % 2 else json.dumps({"caption": row.caption}),
        )
    return {"data": root}


def samples(split):
    for row in ROWS[ROWS["split"] == split].itertuples():
        about = {"key": f"{row.n:09}", "label": row.label, "caption": row.caption, "url": "x", "width": 48}
        for suffix, content in (
            ("jpg", row.bytes),
            ("txt", row.caption.encode()),
            ("json", json.dumps(about).encode()),
        ):
            yield f"{row.n:09}.{suffix}", content


def img2dataset_files(root):
    for split in ("train", "val"):
        for name, content in samples(split):
            put(root / split / "00000" / name, content)
        ROWS[["caption"]].to_parquet(root / split / "00000.parquet")
        put(root / split / "00000_stats.json", "{}")
    return {"data": root}


def tars(root):
    for split in ("train", "val"):
        with tarfile.open(root / f"{split}-000.tar", "w") as tar:
            for name, content in samples(split):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return {"data": root}


def hugging_face(root):
    (root / "data").mkdir()
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}})}
    for split, part in ROWS.groupby("split"):
        images = [{"bytes": content, "path": None} for content in part["bytes"]]
        table = pa.table({"image": images, "label": part["class"], "text": part["caption"]}, metadata=about)
        pq.write_table(table, root / f"data/{split.replace('val', 'validation')}-00000-of-00001.parquet")
    return {"data": root}


def webvision(root, version, kit=False):
    put(root / "info/synsets.txt", "".join(f"n0000000{i} {name}, other name\n" for i, name in enumerate(NAMES)))
    lists, meta = {"google": "", "flickr": ""}, {}
    for row in ROWS[:18].itertuples():
        source, number = "google" if row.n < 12 else "flickr", NAMES.index(row.label)
        query = f"q{number + 1:04}" if version == 1 else f"q{number + 1:05}"
        path = f"{source}{'_images_resized' * (version == 2)}/{query}/id{row.n}.jpg"
        put(root / ("train_images_256" * kit) / path, row.bytes)
        lists[source] += f"{path} {number}\n"
        tags = ["a", "b"] if version == 1 else "a b"
        record = {"id": f"id{row.n}", "rank": str(row.n), "description": row.caption, "tags": tags}
        meta.setdefault(f"{'meta/' * kit}{source}/{query}.json", []).insert(0, record)
    for name, records in meta.items():
        put(root / name, json.dumps(records))
    for source, lines in lists.items():
        put(root / f"info/train_filelist_{source}.txt", lines)
        put(root / ("info/queries.txt" if version == 2 else f"info/queries_{source}.txt"), "1 a+bird\n2 cat\n3 dog\n")
    held = "val_images_resized" if version == 2 and not kit else "val_images_256"
    for row in ROWS[18:].itertuples():
        put(root / held / f"val{row.n}.jpg", row.bytes)
    put(root / "info/val_filelist.txt", "".join(f"val{n}.jpg {n % 3}\n" for n in range(18, 24)))
    return {"data": root}


LAYOUTS = {
    **{suffix: lambda root, suffix=suffix: tables(root, suffix) for suffix in ("tsv", "parquet", "jsonl")},
    **{f.__name__: f for f in (named_columns, frame, unlabelled, folders, img2dataset_files, tars, hugging_face)},
    "webvision1": lambda root: webvision(root, 1),
    "webvision2": lambda root: webvision(root, 2),
    "webvision2_kit": lambda root: webvision(root, 2, kit=True),
}


def load(layout, root, **options):
    (root / "crawl").mkdir(parents=True)
    return load_crawl(run_dir=root / "run", **layout(root / "crawl"), **options)


def essence(crawl):
    columns = ["content", "label", "split", "use", "description", "width", "height"]
    return crawl.manifest[columns].sort_values("content").reset_index(drop=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_manifest(name, tmp_path):
    plain, other = load(lambda root: tables(root, "csv"), tmp_path / "a"), load(LAYOUTS[name], tmp_path / "b")
    assert len(plain.manifest) == 24 and plain.manifest["description"][0] == "my bird, photo 0"
    pd.testing.assert_frame_equal(essence(other), essence(plain))
    assert other.classes == NAMES and list(other.manifest) == list(plain.manifest)
    assert open_image(other.sources(np.array([5]))[0]).size == (48, 40)
    assert not list((tmp_path / "b/run").rglob("*.jpg"))


def test_webvision_metadata_subsets_and_test_list(tmp_path):
    root = webvision(tmp_path / "wv", 1)["data"]
    put(root / "info/test_filelist.txt", "test1.jpg\n")
    assert "test" not in set(load_crawl(root, tmp_path / "run").manifest["split"])
    put(root / "test_images_256/test1.jpg", jpeg(99))
    crawl = load_crawl(root, tmp_path / "run")
    assert crawl.manifest.loc[3, ["rank", "query", "tags", "source"]].tolist() == [3, "a bird", "a b", "google"]
    assert crawl.manifest["image"][crawl.rows("submit")].tolist() == ["test1.jpg"]
    assert len(crawl.rows("val")) == len(crawl.rows("test")) == 3
    assert len(load_crawl(root, tmp_path / "run", subset="flickr").training) == 6


def test_mini_webvision_is_googles_first_classes(tmp_path, monkeypatch):
    monkeypatch.setattr("webvision_nb.data.webvision.MINI_CLASSES", 2)
    crawl = load(lambda root: webvision(root, 1), tmp_path, subset="mini")
    assert crawl.classes == NAMES[:2] and len(crawl.training) == 8 and len(crawl.manifest) == 12


def test_real_synsets_have_distinct_labels(real_data, tmp_path):
    put(tmp_path / "info/synsets.txt", (real_data / "webvision_info/v1/synsets.txt").read_bytes())
    labels = read_synsets(tmp_path)["label"]
    assert labels.nunique() == 1000 and labels[0] == "tench" and "crane (n03126707)" in set(labels)


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    pixels = np.stack([picture(n, (32, 32)) for n in range(60)])
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        batch = {"data": pixels[10 * number :][:10].transpose(0, 3, 1, 2).reshape(10, -1), "labels": list(range(10))}
        put(tmp_path / "home/cifar-10-batches-py" / name, pickle.dumps(batch, protocol=4))
    torch.save({"worse_label": (np.arange(50) + 1) % 10}, tmp_path / "home/CIFAR-10_human.pt")
    monkeypatch.setenv("WEBVISION_DATA", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return pixels


def test_cifar_by_name_and_by_path(cifar, tmp_path):
    clean, noisy = load_crawl("cifar10"), load_crawl("cifar10n-worst")
    assert clean.manifest["label"][:10].tolist() == list(CIFAR_CLASSES)
    assert noisy.manifest["label"][[0, 50]].tolist() == ["automobile", "airplane"]
    assert np.array_equal(open_image(clean.sources(np.array([13]))[0]), cifar[13])
    assert load_crawl(tmp_path / "home", subset="worst").key == noisy.key


def test_cifar_runs_no_code(cifar, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"worse_label": Trap()}, tmp_path / "home/CIFAR-10_human.pt")
    with pytest.raises(UserError, match="not CIFAR-10N's label file"):
        load_crawl("cifar10n-worst")
    put(tmp_path / "home/cifar-10-batches-py/test_batch", pickle.dumps(Trap()))
    with pytest.raises(UserError, match="only arrays"):
        load_crawl("cifar10")
    assert not (tmp_path / "ran").exists()


def test_a_failed_download_says_where_to_put_the_files(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr("torchvision.datasets.utils.download_and_extract_archive", offline)
    monkeypatch.setenv("WEBVISION_DATA", str(tmp_path))
    with pytest.raises(UserError, match=f"unpacked, in {tmp_path}"):
        load_crawl("cifar10", tmp_path / "run")


def test_a_class_called_train_is_not_a_split(tmp_path):
    for n in range(9):
        put(tmp_path / "crawl" / ["car", "ship", "train"][n % 3] / f"{n}.jpg", jpeg(n))
    assert load_crawl(tmp_path / "crawl", tmp_path / "crawl/run").classes == ["car", "ship", "train"]


def test_a_tar_cut_short_is_named(tmp_path):
    tars(tmp_path)
    put(tmp_path / "train-000.tar", (tmp_path / "train-000.tar").read_bytes()[:9000])
    with pytest.raises(UserError, match="train-000.tar is cut short"):
        load_crawl(tmp_path, tmp_path / "run")
