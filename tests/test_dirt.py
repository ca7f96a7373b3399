"""Broken images, messy tables, copies and odd crawls."""

import io
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK, picture, write_crawl
from PIL import Image

from webvision_nb import UserError, load_classifier, load_crawl, score_crawl, train_model
from webvision_nb.core import plots
from webvision_nb.core.images import open_image
from webvision_nb.core.tables import write_csv

LABELS = ["cat", "dog"] * 10


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def root(tmp_path):
    write_crawl(tmp_path / "crawl", LABELS)
    return tmp_path / "crawl"


def load(root, **options):
    return load_crawl(root, root.parent / "run", **options)


def append(root, *lines):
    with (root / "train.csv").open("a", encoding="utf-8") as file:
        file.write("".join(f"{line}\n" for line in lines))


def test_broken_files_are_set_aside_with_their_reason(root):
    files = {
        "cut.jpg": encoded(picture(50, (400, 400)), "JPEG")[:-2000],
        "page.jpg": b"<html>404</html>",
        "empty.jpg": b"",
        "huge.png": encoded(Image.new("1", (12000, 12000)), "PNG"),
        "png.jpg": encoded(picture(51), "PNG"),
        "webp.jpg": encoded(picture(52), "WEBP"),
    }
    for name, content in files.items():
        (root / name).write_bytes(content)
    append(root, *(f"{name},cat" for name in [*files, "gone.jpg", "img"]), "img/0.png,")
    crawl = load(root)
    reasons = dict(pd.read_csv(crawl.run.folder / "rejected.csv").to_numpy())
    expected = {"cut.jpg": "truncated", "page.jpg": "not an image", "empty.jpg": "empty", "huge.png": "too large"}
    expected |= {"gone.jpg": "not found", "img": "cannot be read", "img/0.png": "no label"}
    assert reasons.keys() == expected.keys() and all(expected[name] in reasons[name] for name in expected)
    assert {"png.jpg", "webp.jpg"} <= set(crawl.manifest["image"])


def test_every_colour_mode_becomes_rgb_on_white(tmp_path):
    red, clear = Image.new("RGB", (8, 8), (200, 30, 30)), Image.new("P", (8, 8))
    cases = [
        (encoded(red.convert("CMYK"), "JPEG"), (200, 30, 30)),
        (encoded(Image.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
        (encoded(red.quantize(), "PNG"), (200, 30, 30)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 128)), "PNG"), (127, 127, 127)),
        (encoded(clear, "PNG", transparency=0), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((8, 8), 16384, np.uint16)), "PNG"), (64, 64, 64)),
        (encoded(red, "GIF", save_all=True, append_images=[Image.new("RGB", (8, 8))]), (200, 30, 30)),
    ]
    for content, colour in cases:
        (tmp_path / "x").write_bytes(content)
        for source in (tmp_path / "x", Image.open(io.BytesIO(content))):
            assert np.abs(np.subtract(open_image(source).getpixel((4, 4)), colour)).max() <= 3


def test_exif_rotation_is_applied_once_and_before_hashing(root):
    exif = Image.Exif()
    exif[274] = 6
    picture(0).rotate(90, expand=True).save(root / "side.png", exif=exif)
    append(root, "side.png,cat")
    assert np.array_equal(open_image(open_image(root / "side.png")), picture(0))
    pair = load(root).manifest.iloc[[0, -1]]
    assert pair[["width", "height"]].to_numpy().tolist() == [[48, 40]] * 2 and set(pair["fault"]) == {"", "duplicate"}


def test_placeholders_go_but_a_photo_with_three_labels_stays(tmp_path):
    root = tmp_path / "crawl"
    write_crawl(root, list("abcde") * 6)
    for n in range(6):
        picture(100).save(root / f"gone{n}.jpg", quality=80 + n)
    append(root, *(f"gone{n}.jpg,{'abcde'[n % 5]}" for n in range(6)), "img/0.png,b", "img/0.png,c")
    scores = score_crawl(load(root), "density", preset="demo").set_index("image")
    assert (scores.filter(like="gone", axis=0)["verdict"] == "placeholder").sum() == 6
    assert not scores.filter(like="gone", axis=0)["keep"].any() and scores.loc["img/0.png", "keep"].all()


def test_a_resized_copy_of_a_validation_picture_never_trains(root):
    picture(3, (200, 160)).save(root / "img/3.png")
    picture(3, (100, 80)).save(root / "copy.jpg", quality=70)
    picture(77).save(root / "other.png")
    (root / "val.csv").write_text("image,label\ncopy.jpg,dog\nother.png,cat\n")
    crawl = load(root)
    assert crawl.manifest.loc[3, ["fault", "use"]].tolist() == ["leak", "none"]
    assert len(crawl.rows("train")) == 19


def test_copies_of_real_photos_are_found_and_others_are_not(real_data, tmp_path):
    photos = sorted((real_data / "flowers/roses").glob("*.jpg"))[:60]
    for number, photo in enumerate(photos):
        image, folder = Image.open(photo), tmp_path / "crawl" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / f"{number}_original.jpg")
        image.resize((image.width * 2 // 5, image.height * 2 // 5)).save(folder / f"{number}_small.jpg", quality=60)
    manifest = load(tmp_path / "crawl").manifest
    photo = manifest["image"].str.extract(r"(\d+)_", expand=False)
    assert (manifest.groupby(photo)["group"].nunique() == 1).mean() >= 0.95
    assert photo.groupby(manifest["group"]).nunique().max() == 1


@pytest.mark.parametrize("seed", range(5))
def test_copies_never_straddle_a_split(seed, tmp_path):
    root, rng = tmp_path / "crawl", np.random.default_rng(seed)
    write_crawl(root, list("abc") * 15)
    for n in range(25):
        shutil.copy(root / f"img/{rng.integers(45)}.png", root / f"copy{n}.png")
    append(root, *(f"copy{n}.png,{rng.choice(list('abc'))}" for n in range(25)))
    manifest = load(root).manifest.query("use != 'none'")
    assert set(manifest["use"]) == {"train", "val", "test"}
    assert manifest.groupby("content")["use"].nunique().max() == 1


MESSES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "header case": lambda text: text.replace("image", "Image").replace("label", "LABEL"),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", " \n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,\n"),
    "title": lambda text: "My crawl, May\n\n" + text,
    "windows": lambda text: text.replace("/", "\\").replace("\n", "\r\n"),
    "trailing commas": lambda text: text.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("mess", MESSES)
def test_tables_read_the_same_however_they_were_saved(root, mess):
    (root / "classes.csv").write_text("label,gloss\ndog,barks\ncat,purrs\n")
    clean = load(root)
    for name in ("train.csv", "classes.csv"):
        (root / name).write_bytes(MESSES[mess]((root / name).read_text()).encode())
    messy = load(root)
    assert messy.key == clean.key and messy.rejected.empty
    assert messy.class_table[["label", "gloss"]].to_numpy().tolist() == [["dog", "barks"], ["cat", "purrs"]]


def test_labels_and_paths_stay_as_typed(tmp_path):
    root = tmp_path / "my crawl é"
    write_crawl(root, ["NA", "null", "007", "7"] * 2)
    picture(60).save(root / unicodedata.normalize("NFD", "café 1.png"))
    append(root, "café 1.png,NA")
    crawl = load(root)
    assert crawl.classes == ["007", "7", "NA", "null"] and crawl.rejected.empty


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("image,label\n", "crawl is empty"),
        ("img/0.png,cat\n", "no header"),
        ("image,label\nimg/0.png,cat\nimg/1.png,dog,extra\n", "line 3"),
        ("path,file,label\nimg/0.png,x,cat\n", "could be path or file"),
        ("image,label\nimg/0.png,cat\nimg/1.png,Cat\n", "differ only in case"),
        ("image,label\nimg/0.png,cat\nimg/1.png,cat\n", "needs two classes"),
        ("image,label\nold/0.png,cat\nold/1.png,dog\n", "There is a file of that name at .*img"),
        ("image,label,rank\nimg/0.png,cat,1.000\n", "whole number"),
        ("image\nimg/0.png\n", "No training row has a label"),
    ],
)
def test_what_is_ambiguous_or_hopeless_gets_a_message(root, text, message):
    (root / "train.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load(root)


def test_other_columns_are_ignored_and_a_mistyped_one_is_not(root):
    write_crawl(root, LABELS, length=3, offset=7, problem="spots", breed="x")
    assert len(load(root).manifest) == len(LABELS)
    with pytest.raises(UserError, match="Did you mean 'breed'"):
        load(root, columns="label=bread")


def test_classes_csv_settles_letter_case(root):
    append(root, "img/1.png,CAT")
    (root / "classes.csv").write_text("label\nCat\ndog\n")
    assert load(root).classes == ["Cat", "dog"]


def test_accents_and_ranks_as_other_programs_write_them(root):
    write_crawl(root, ["caf\u00e9", "cafe\u0301", "tea", "tea"], rank=["1.0", "2,0", "1.2E+01", "n/a"])
    crawl = load(root)
    assert crawl.classes == ["caf\u00e9", "tea"] and crawl.manifest["rank"].fillna(0).tolist() == [1, 2, 12, 0]


def test_limits(root, monkeypatch):
    write_crawl(root, LABELS, title=["x" * 100_001, *"y" * 19])
    assert "longer than the limit" in load(root).rejected["reason"][0]
    monkeypatch.setattr("webvision_nb.data.labels.MAX_CLASSES", 1)
    with pytest.raises(UserError, match="the limit is 1"):
        load(root)


def test_an_empty_folder_says_what_it_needs(tmp_path):
    (tmp_path / "crawl").mkdir()
    with pytest.raises(UserError, match="is empty. It needs a train.csv"):
        load(tmp_path / "crawl")


def test_a_small_awkward_crawl_trains(tmp_path):
    """Three classes, one with one image and no validation rows, an unknown validation label, a last batch of one."""
    root = tmp_path / "crawl"
    write_crawl(root, ["a"] + ["$b$", "=c"] * 8, title="<b>$\\frac$</b>")
    for n in range(5):
        picture(90 + n).save(root / f"v{n}.png")
    (root / "val.csv").write_text("image,label\nv0.png,$b$\nv1.png,=c\nv2.png,$b$\nv3.png,=c\nv4.png,zebra\n")
    crawl = load(root)
    assert crawl.rejected.to_numpy().tolist() == [["v4.png", "no training image has its label"]]
    scores = score_crawl(crawl, "tfidf,probe,graph,confusion,density,coarse", preset="demo")
    assert scores.groupby("label")["keep"].any().all()
    model = train_model(crawl, "resnet", epochs=1, batch_size=16, **QUICK)
    assert model.metrics["top5"] == 1 and load_classifier(model.folder).classes == ["$b$", "=c", "a"]


def test_too_few_images_to_measure(tmp_path):
    write_crawl(tmp_path / "crawl", ["a", "b"])
    with pytest.raises(UserError, match="too few images"):
        train_model(load(tmp_path / "crawl"))


def test_users_text_stays_text(tmp_path, monkeypatch):
    write_csv(pd.DataFrame({"a": ["=1+1", "@x", "-2", "+cmd", "fine"], "b": -1.5}), tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv")["a"].tolist() == ["'=1+1", "'@x", "-2", "'+cmd", "fine"]
    shown = []
    monkeypatch.setattr(plots, "display", lambda content, raw: shown.append(content["text/html"]))
    plots.show_table(pd.DataFrame({"label": ["<script>"]}))
    assert "&lt;script&gt;" in shown[0]
    monkeypatch.setattr(plots.plt, "show", lambda: plots.plt.savefig(tmp_path / "grid.png"))
    plots.plain_style()
    plots.show_grid({"$\\frac$": [(picture(0), "$x^$")]})  # as formulas, both would raise
    assert (tmp_path / "grid.png").exists()
