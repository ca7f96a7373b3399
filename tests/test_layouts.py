"""Folders and tables as people have them: the right classes or a question, and every file accounted for."""

import io
import json
import os
import sys
import tarfile
import zipfile
from collections import Counter
from itertools import count
from pathlib import PureWindowsPath

import numpy as np
import pandas as pd
import pytest
from conftest import picture
from PIL import Image

from webvision_nb import UserError, export_data, load_crawl, score_crawl
from webvision_nb.core.images import open_image
from webvision_nb.data.data import describe_crawl
from webvision_nb.data.files import list_files, stored_folder
from webvision_nb.ensemble.classifier import list_images
from webvision_nb.filter.overrules import current_overrules, record_decisions

SEEDS = count()
BIRDS = {"train/owl": 4, "train/tern": 4}


def photo(kind="JPEG"):
    picture(next(SEEDS)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def save(root, files):
    """Write files, given as names of fresh pictures or as a mapping from names to contents."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content or photo())


def inside(folders, pattern="p{}.jpg"):
    return [f"{folder}/{pattern.format(n)}".lstrip("/") for folder in folders.split(",") for n in range(1, 5)]


def lines(header, *rows):
    return "\n".join([header, *rows]) + "\n"


def labelled(pattern, separator=","):
    """Rows for the pictures p1 to p8, which are owls and terns in turn."""
    return [pattern.format(f"p{n}") + separator + ("tern", "owl")[n % 2] for n in range(1, 9)]


def eight(folder):
    return [f"{folder}/p{n}.jpg" for n in range(1, 9)]


def archive(path, files):
    files = files if isinstance(files, dict) else {name: photo() for name in files}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for name, content in files.items():
                out.writestr(name, content)
        return
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as out:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            out.addfile(member, io.BytesIO(content))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "crawl").mkdir()
    return tmp_path / "crawl"


def load(root, name="", **options):
    return load_crawl(root / name, root.parent / "run", **options)


def counts(crawl):
    return Counter(crawl.manifest["split"] + "/" + crawl.manifest["label"])


def expect(names):
    return Counter(4 * names.split(","))


@pytest.mark.parametrize(
    ("folders", "rows"),
    [
        ("Training Set/owl,Training Set/tern,TestData/owl", "train/owl,train/tern,test/owl"),
        ("seg_train/seg_train/owl,seg_train/seg_train/tern,seg_test/seg_test/owl", "train/owl,train/tern,test/owl"),
        (
            "download/birds/trainset/owl,download/birds/trainset/tern,download/birds/valset/owl",
            "train/owl,train/tern,val/owl",
        ),
        ("owl/train,owl/test,tern/train", "train/owl,train/tern,test/owl"),
        ("owl,tern,test/owl", "train/owl,train/tern,test/owl"),
        ("owl/images,tern/images", "train/owl,train/tern"),
        ("owl,owl/more,tern", "train/owl,train/owl,train/tern"),
        ("train/owl,train/tern,test/test", "train/owl,train/tern,test/"),
        ("train/owl,train/tern,test", "train/owl,train/tern,test/"),
        ("freight train,test tube", "train/freight train,train/test tube"),
        ("valid,invalid", "train/valid,train/invalid"),
        ("00000,00001", "train/00000,train/00001"),
        ("models,outputs", "train/models,train/outputs"),
    ],
)
def test_folders_with_one_reading(root, folders, rows):
    save(root, inside(folders))
    crawl = load(root)
    assert counts(crawl) == expect(rows) and crawl.rejected.empty


@pytest.mark.parametrize(
    ("folders", "layout", "rows"),
    [
        ("o/owl,o/osprey,t/tern", "subfolders", "train/owl,train/osprey,train/tern"),
        ("o/owl,t/tern", "subfolders", "train/owl,train/tern"),
        ("owl/bing,owl/flickr,tern/bing", "folders", "train/owl,train/owl,train/tern"),
        ("train/toy,train/real,bus", "classes", "train/train,train/train,train/bus"),
        ("train/owl,train/tern,spare", "folders", "train/owl,train/tern"),
        ("exam,quiz,test", "classes", "train/exam,train/quiz,train/test"),
        ("batch_1,batch_2", "folders", "train/batch_1,train/batch_2"),
        ("images,masks", "folders", "train/images,train/masks"),
        ("google/q0001,google/q0002", "subfolders", "train/q0001,train/q0002"),
    ],
)
def test_folders_with_several_readings_ask(root, folders, layout, rows):
    save(root, inside(folders))
    with pytest.raises(UserError, match=f"layout={layout}"):
        load(root)
    crawl = load(root, layout=layout)
    assert counts(crawl) == expect(rows) and crawl.origin["layout"] == layout
    assert len(crawl.manifest) + len(crawl.rejected) == len(inside(folders))


def test_the_layout_and_the_classes_are_printed(root):
    save(root, inside("owl,tern"))
    assert "Read as class folders (layout=folders).\n  Classes: owl (4), tern (4)" in describe_crawl(load(root))
    with pytest.raises(UserError, match="Did you mean 'folders'"):
        load(root, layout="folder")
    with pytest.raises(UserError, match="nothing to read"):
        load(root, layout="table")


TABLES = {
    "bare names": (eight("photos"), {"train.csv": lines("file,class", *labelled("{}.jpg"))}),
    "ids with namesakes": ([*eight("train"), *eight("test")], {"labels.csv": lines("id,label", *labelled("{}"))}),
    "doubled folder": (eight("train/train"), {"train.csv": lines("image_id,label", *labelled("{}"))}),
    "two parts": ([*eight("part_1")[:3], *eight("part_2")[3:]], {"a.csv": lines("id,label", *labelled("{}"))}),
    "table in a folder": (eight("pics"), {"meta/birds.tsv": lines("path\tlabel", *labelled("pics/{}.jpg", "\t"))}),
    "results beside it": (
        eight("pics"),
        {name: lines("image,label", *labelled("pics/{}.jpg")) for name in ("train.csv", "test_results.csv")},
    ),
    "one-hot": (
        eight("train"),
        {
            "train/_classes.csv": lines(
                "filename, Unlabeled, owl, tern", *(f"p{n}.jpg, 0, {n % 2}, {1 - n % 2}" for n in range(1, 9))
            )
        },
    ),
    "captions only": (inside("owl,tern"), {"metadata.csv": lines("file_name,text", "owl/p1.jpg,at dusk")}),
    "flags beside captions": (
        inside("owl,tern"),
        {"metadata.csv": lines("file_name,text,day,night", "owl/p1.jpg,x,0,1", "tern/p1.jpg,y,1,0")},
    ),
    "an empty class list": (inside("owl,tern"), {"classes.csv": "label\n"}),
    "shards in class folders": ([f"{name}/00000/0000000{n}.jpg" for name in ("owl", "tern") for n in range(4)],),
    "class names only": (inside("owl,tern"), {"labels.csv": lines("id,label", "0,owl", "1,tern")}),
    "lists": (
        eight("x"),
        {"train.csv": lines("image,label", *(r.replace(",", ",['") + "']" for r in labelled("x/{}.jpg")))},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_find_their_pictures(root, name):
    for files in TABLES[name]:
        save(root, files)
    crawl = load(root)
    assert counts(crawl) == BIRDS and not crawl.manifest["file"].str.contains("crawl/test/").any()


def test_a_missing_picture_never_gets_its_namesake(root):
    save(root, [*eight("train")[1:], *eight("test")])
    save(root, {"train.csv": lines("id,label", *labelled("{}")), "test.csv": lines("id", "p2")})
    crawl = load(root)
    assert crawl.rejected.iloc[0].tolist() == ["p1", "file not found"]
    assert crawl.manifest["file"].iloc[-1].endswith("test/p2.jpg")


def test_images_names_the_pictures_folder(root):
    save(root, [*eight("large"), *eight("small"), *inside("../away/owl,../away/tern")])
    save(root, {"train.csv": lines("image,label", *labelled("{}.jpg"))})
    with pytest.raises(UserError, match="could be .*large.* or .*small.*images="):
        load(root)
    crawl = load(root, images="small")
    assert crawl.manifest["file"].str.contains("small").all() and set(crawl.rejected["image"]) == set(eight("large"))
    (root / "train.csv").unlink()
    assert counts(load(root, images=root.parent / "away")) == BIRDS


def test_a_table_and_folders_that_disagree_ask(root):
    save(root, [*eight("spring")[:4], *eight("autumn")[4:]])
    save(root, {"birds.csv": lines("image,label", *labelled("{}.jpg")[:7])})
    with pytest.raises(UserError, match="(?s)layout=folders.*autumn, spring.*layout=table.*owl, tern"):
        load(root)
    assert load(root, layout="table").classes == ["owl", "tern"]
    assert load(root, layout="folders").classes == ["autumn", "spring"]


@pytest.mark.parametrize("header", ["id,species", "Foto,Art"])
def test_a_table_of_labels_that_cannot_be_used_puts_the_folders_in_doubt(root, header):
    save(root, [*eight("spring")[:4], *eight("autumn")[4:]])
    save(root, {"train_labels.csv": lines(header, *labelled("{}"))})
    with pytest.raises(UserError, match="train_labels.csv may hold the labels.*columns="):
        load(root)
    assert counts(load(root, columns=dict(zip(("image", "label"), header.split(","), strict=True)))) == BIRDS


def test_sidecars_and_folders_that_disagree_ask(root):
    names = inside("spring,autumn")
    save(root, names)
    save(root, {name.replace(".jpg", ".cls"): ("owl", "tern")[n % 2] for n, name in enumerate(names)})
    with pytest.raises(UserError, match="layout=sidecars"):
        load(root)
    assert counts(load(root, layout="sidecars")) == BIRDS


@pytest.mark.parametrize("several", ['"owl, tern"', "owl|tern", "owl tern", "\"['owl', 'tern']\""])
def test_several_labels_are_not_a_class(root, several):
    save(root, [*eight("x"), "x/both.jpg"])
    save(root, {"train.csv": lines("image,labels", *labelled("x/{}.jpg"), f"x/both.jpg,{several}")})
    crawl = load(root)
    assert counts(crawl) == BIRDS and crawl.rejected.to_numpy().tolist() == [["x/both.jpg", "it has several labels"]]


@pytest.mark.parametrize("other", ["owl.", "owl_", "'owl'", "o\u200bwl"])
def test_a_label_with_stray_marks_is_not_a_class(root, other):
    save(root, inside(f"owl,tern,{other}"))
    with pytest.raises(UserError, match="differ only in"):
        load(root)
    save(root, {"classes.csv": "label\nowl\n"})
    assert load(root).classes == ["owl", "tern"]


@pytest.mark.parametrize("closing", ['10" wings', 'wings of 10"', "never"])
@pytest.mark.parametrize("pattern", ["x/{}.jpg", "{}"])
def test_a_stray_quote_loses_no_row(root, closing, pattern):
    save(root, eight("x"))
    titles = ["a", '"Night', "b", "c", closing, "d", "e", "f"]
    text = lines("image,label,title", *map(",".join, zip(labelled(pattern), titles, strict=True)))
    save(root, {"a.csv": text, "a.tsv": text.replace(",", "\t")})
    assert load(root, "a.tsv").manifest["title"].tolist() == titles
    with pytest.raises(UserError, match="quote"):
        load(root, "a.csv")


def test_a_caption_of_several_lines_is_no_stray_quote(root):
    save(root, eight("x"))
    caption = "Seen today\nbird,owl,dusk\nhttp://x.org/a.jpg, and more"
    save(root, {"train.csv": lines("image,label,title", *(f'{row},"{caption}"' for row in labelled("x/{}.jpg")))})
    assert set(load(root).manifest["title"]) == {caption}


@pytest.mark.parametrize("name", ["birds.tar", "birds.zip", "birds.tar.gz"])
def test_class_folders_in_an_archive(root, name):
    files = {name: photo() for name in [*inside("./birds/train/owl,./birds/train/tern"), "birds/val/owl/get.php"]}
    archive(root / name, files | {"__MACOSX/birds/._p1.jpg": b"x", "birds/README": b"hello"})
    for crawl in (load(root), load(root, name)):
        assert counts(crawl) == BIRDS | {"val/owl": 1} and crawl.rejected.empty
        assert open_image(crawl.sources(np.array([8]))[0]).size == (48, 40)


def test_an_archive_for_each_class_and_one_beside_its_content(root):
    for name in ("owl", "tern"):
        archive(root / f"{name}.zip", inside(""))
    assert counts(load(root)) == BIRDS
    save(root, inside("a,b"))
    with pytest.raises(UserError, match="layout=archives"):
        load(root)
    assert counts(load(root, layout="archives")) == BIRDS
    for name, folder in (("owl.zip", "a"), ("tern.zip", "b")):
        zipfile.ZipFile(root / name).extractall(root / folder)
    assert load(root).rejected["image"].tolist() == ["owl.zip", "tern.zip"]


@pytest.mark.parametrize("damage", ["between members", "in a header", "overwritten header"])
def test_a_tar_that_breaks_off_is_named(root, damage):
    archive(root / "a.tar", inside("owl,tern"))
    with tarfile.open(root / "a.tar") as tar:
        at, content = tar.getmembers()[6].offset, (root / "a.tar").read_bytes()
    rest = {"between members": b"", "in a header": content[at:][:99], "overwritten header": b"?" + content[at + 1 :]}
    (root / "a.tar").write_bytes(content[:at] + rest[damage])
    with pytest.raises(UserError, match="a.tar is cut short"):
        load(root)


def test_webdataset_keys(root):
    members = {
        f"s{n}.{part}": photo() if "jpg" in part else b"%d" % (n % 2) for n in range(8) for part in ("a.jpg", "b.cls")
    }
    archive(root / "shard-0.tar", members)
    assert counts(load(root)) == {"train/0": 4, "train/1": 4}


def test_parquet_rows_with_bytes_a_path_or_neither(root):
    save(root, ["p.jpg"])
    cells = [{"bytes": photo(), "path": None} for _ in range(7)]
    cells = [None, *cells[:3], {"bytes": None, "path": None}, *cells[3:], {"bytes": None, "path": "p.jpg"}]
    labels = ["owl"] * 5 + ["tern"] * 5
    pd.DataFrame({"sha": [b"\xff\x00"] * 10, "photo": cells, "label": labels}).to_parquet(root / "part-0.parquet")
    crawl = load(root)
    assert counts(crawl) == {"train/owl": 3, "train/tern": 5}
    assert crawl.rejected["image"].tolist() == ["part-0.parquet#0", "part-0.parquet#4"]


def test_the_webvision_kit(root):
    names = {f"google_images_resized/q0000{n % 2}/id{n}.jpg {n % 2}": f"train/n0{n % 2}/id{n}.jpg" for n in range(8)}
    save(root, [*names.values(), "val/val1.jpg", "webvision2018_test/val/test1.jpg", "train/n00/stray.jpg"])
    lists = {"info/train_filelist_all.txt": lines(*names), "meta/val.txt": "val1.jpg 1"}
    save(root, lists | {"info/synsets.txt": "n00 owl\nn01 tern", "webvision2018_test/meta/val.txt": "test1.jpg 0"})
    crawl = load(root)
    assert counts(crawl) == BIRDS | {"val/tern": 1, "test/": 1}
    assert crawl.rejected["image"].tolist() == ["train/n00/stray.jpg"]


@pytest.mark.parametrize(
    ("names", "ranked"),
    [
        (inside("owl,tern", "Image_{}.jpg"), True),
        (inside("owl,tern", "{:06}.png"), True),
        (inside("owl,tern", "{}.jpg"), False),
        (inside("owl,tern", "image_{:04}.jpg"), False),
        (inside("owl,tern", "20210{}.jpg"), False),
        ([*inside("owl,tern", "{:06}.jpg"), "owl/000000.jpg", "tern/000000.jpg"], False),
        ([f"{('owl', 'tern')[n % 2]}/{n:06}.jpg" for n in range(1, 9)], False),
    ],
)
def test_only_a_downloaders_numbers_are_ranks(root, names, ranked):
    save(root, names)
    assert load(root).manifest["rank"].dropna().tolist() == ([1, 2, 3, 4] * 2 if ranked else [])


def test_heic_is_read_and_pillow_is_left_alone(root, monkeypatch):
    import pillow_heif

    save(root, inside("owl,tern"))
    pillow_heif.from_pillow(picture(next(SEEDS), (96, 64))).save(root / "owl/phone.HEIC")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        assert "pip install pillow-heif" in load(root).rejected["reason"][0]
    crawl = load(root)
    assert crawl.rejected.empty and 96 in set(crawl.manifest["width"]) and "HEIF" not in Image.OPEN


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_text_that_is_not_utf8_harms_only_itself(root):
    odd = os.fsdecode(b"owl/h\xe9ron.jpg")
    save(root, [*inside("owl,tern"), odd])
    save(root, {"owl/p1.txt": b"\xe9t\xe9", "owl/p2.json": "{", "owl/p3.json": '{"title": "cut \\ud83d"}'})
    crawl = load(root)
    assert len(crawl.manifest) == 9 and "h\ufffddce9ron.jpg" in describe_crawl(crawl)
    assert crawl.rejected["image"].tolist() == ["owl/p1.txt", "owl/p2.json", "the title of owl/p3.jpg"]
    assert [open_image(path).size for path in list_images(root)] == [(48, 40)] * 9
    save(root, {"train.csv": b"image,label,title\nowl/h\xe9ron.jpg,owl,ok\ntern/p1.jpg,tern,\xe9t\xe9\n"})
    crawl = load(root)
    assert crawl.manifest["title"].tolist() == ["ok", ""] and "the title of tern/p1.jpg" in set(crawl.rejected["image"])
    save(root, {"train.csv": b"image,label\nowl/p1.jpg,h\xe9ron\ntern/p1.jpg,tern\n"})
    with pytest.raises(UserError, match="not UTF-8"):
        load(root)


def test_links_are_followed_once_and_in_linear_time(root, monkeypatch):
    save(root.parent, [f"store/{n}/p.jpg" for n in range(200)])
    for n in range(200):
        (root / f"class{n}").symlink_to(root.parent / f"store/{n}")
    (root / "class0/back").symlink_to(root)
    (root / "up").symlink_to(root.parent)
    monkeypatch.setattr("pathlib.Path.is_relative_to", None)
    assert len(list_files(root)) == 200


def test_files_are_spelt_with_forward_slashes_on_windows():
    assert stored_folder(PureWindowsPath(r"C:\crawl\birds")) == "C:/crawl/birds/"


def test_pictures_of_a_validation_table_are_not_training_rows(root):
    save(root, inside("owl,tern"))
    save(root, {"val.csv": lines("image,label", ".\\owl\\p1.jpg,owl", f"{root}/owl/../tern/p1.jpg,tern")})
    assert counts(load(root)) == {"train/owl": 3, "train/tern": 3, "val/owl": 1, "val/tern": 1}


def test_the_crawl_may_be_its_own_run_folder_and_hold_its_exports(root):
    save(root, inside("models,+ve,'-ve,AC_DC"))
    first = load_crawl(root, root)
    score_crawl(first, "probe", preset="demo")
    for name in ("clean", "clean.csv", "clean.parquet"):
        export_data(root, root / name)
        assert load(root, name).classes == first.classes
    assert set(pd.read_csv(root / "clean.csv")["label"]) == {"models", "'+ve", "''-ve", "AC_DC"}
    again = load_crawl(root, root)
    assert again.folder == first.folder and again.rejected["reason"].str.contains("export").all()


@pytest.mark.parametrize("out", ["clean", "clean.csv"])
def test_export_notices_a_picture_that_changed_or_moved(root, out):
    save(root, inside("owl,tern"))
    scores = score_crawl(load(root), "probe", preset="demo")
    name, places = scores["image"][scores["keep"]].iloc[0], (root.parent / "run", root.parent / out)
    (root / name).unlink()
    with pytest.raises(UserError, match=f"{name} has moved"):
        export_data(*places)
    save(root, [name])
    with pytest.raises(UserError, match=f"{name} has changed"):
        export_data(*places)
    load(root)
    with pytest.raises(UserError, match=f"{name}.* changed"):
        export_data(*places)
    assert not places[1].exists()


def test_predict_finds_what_a_crawl_finds(root):
    save(root, ["a.jpg?w=2", "deep/get.php", "plain"])
    save(root, {"notes.txt": "hi", "page.php": "<html>", "vector.svg": "<svg>", "more.zip": "PK"})
    assert {path.name for path in list_images(root)} == {"a.jpg?w=2", "get.php", "plain", "vector.svg", "more.zip"}


def test_classes_can_be_merged(root):
    save(root, inside("train/owl,train/Hoot_Owl,train/strix,train/tern,val/strix,test/hoot owl"))
    save(root, {"train/strix/p1.jpg": (root / "train/owl/p1.jpg").read_bytes()})
    save(root, {"classes.csv": lines("Label,Merge Into", "strix, HOOT OWL", "hoot owl,Owl", "tern,tern")})
    crawl = load(root)
    assert counts(crawl) == expect("train/owl,train/owl,train/owl,train/tern,val/owl,test/owl")
    assert crawl.classes == ["tern", "owl"] and (crawl.manifest["fault"] == "duplicate").sum() == 1
    for merges, message in ((["strix,owk"], "Did you mean 'owl'"), (["strix,owl", "owl,strix"], "strix into owl into")):
        save(root, {"classes.csv": lines("label,merge_into", *merges)})
        with pytest.raises(UserError, match=message):
            load(root)


@pytest.mark.parametrize("on_disk", [True, False])
def test_row_order_and_names_change_no_split(root, on_disk):
    contents, found = [photo() for _ in range(30)], []
    for seed in range(2):
        order = np.random.default_rng(seed).permutation(36)
        rows = {f"{seed}/{place}.jpg": number for place, number in enumerate(order)}
        save(root, {name: contents[n % 30] for name, n in rows.items() if on_disk})
        save(root, {"t.csv": lines("image,label,title", *(f"{name},{'ab'[n % 2]},t{n}" for name, n in rows.items()))})
        found.append(load(root, "t.csv").manifest.set_index("title")[["use", "fault", "group"]].sort_index())
    pd.testing.assert_frame_equal(*found)


@pytest.mark.parametrize("seed", range(40))
def test_every_picture_and_row_is_used_or_rejected(root, seed):
    rng = np.random.default_rng(seed)
    splits = [[""], ["train/"], ["train/", "val/"], ["training_set/", "test_set/"]][rng.integers(4)]
    wrapper, labels = rng.choice(["", "", "download/"]), ["owl", "tern", "kite"][: rng.integers(2, 4)]
    suffixes = [".jpg", ".JPG", ".png", "", ".php", ".jpg?w=64"]
    truth = {
        f"{wrapper}{s}{c}/{next(SEEDS)}{rng.choice(suffixes)}": c for s in splits for c in labels for _ in range(6)
    }
    files = {name: photo() for name in truth}
    for name in rng.choice(list(truth), 2):
        files[name] = files[name][:-200]
    strays = [
        "cover.png",
        ".trash/old.jpg",
        f"{wrapper}{splits[0]}owl/.a.jpg",
        f"{wrapper}{splits[0]}owl/more/a.jpg",
        "spare/a.jpg",
    ]
    files |= {str(name): photo() for name in rng.choice(strays, rng.integers(3))}
    form, rows = rng.choice(["folders", "train.csv", "index.jsonl", "a.tar", "a.zip"]), []
    if form.startswith("a."):
        archive(root / form, files)
    else:
        save(root, files)
    if form in ("train.csv", "index.jsonl"):
        rows = [{"image": name, "label": label} for name, label in truth.items() if rng.random() < 0.9]
        rows += [{"image": "gone.jpg", "label": "owl"}]
        text = pd.DataFrame(rows).to_csv(index=False) if form == "train.csv" else lines(*map(json.dumps, rows))
        save(root, {form: text})
    try:
        crawl = load(root)
    except UserError as error:
        assert "spare/a.jpg" in files and "layout=folders" in str(error)
        return
    seen = [*crawl.manifest["image"], *pd.read_csv(crawl.run.folder / "rejected.csv", dtype=str)["image"]]
    assert sorted(seen) == sorted({*files, *(row["image"] for row in rows)})
    used = crawl.manifest[crawl.manifest["image"].isin(truth)]
    assert len(used) > len(truth) / 2 and (used["label"] == used["image"].map(truth)).all()


def zipped(path, names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, photo())
    return path


def test_pictures_of_one_name_in_two_archives_can_be_told_apart(tmp_path):
    (tmp_path / "data").mkdir()
    zipped(tmp_path / "data/first.zip", inside("owl,tern"))
    zipped(tmp_path / "data/second.zip", ["owl/p1.jpg", "tern/p9.jpg"])
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    names = crawl.training["image"]
    assert names.is_unique and {"first.zip/owl/p1.jpg", "owl/p2.jpg", "tern/p9.jpg"} <= set(names)
    row = names.tolist().index("second.zip/owl/p1.jpg")
    record_decisions(crawl, pd.DataFrame({"decision": ["drop"]}, [row]))
    assert current_overrules(crawl).index.tolist() == [row]


@pytest.mark.parametrize("name", ["test.csv", "labels.csv"])
def test_predictions_under_a_usual_name_are_no_labels(name, tmp_path):
    save(tmp_path / "data", inside("train/owl,train/tern,test"))
    guesses = [f"{image},owl,0.9,True" for image in inside("test")]
    save(tmp_path / "data", {name: "\n".join(["image,label,confidence,known", *guesses])})
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    assert len(crawl.training) == 8 and crawl.is_noisy("test")
    assert "predictions" in crawl.rejected.set_index("image")["reason"][name]


def test_a_file_given_by_its_path_trains_whatever_its_name(tmp_path):
    save(tmp_path, inside("owl,tern"))
    rows = [f"{name},{name.split('/')[0]}" for name in inside("owl,tern")]
    save(tmp_path, {"blood_test.csv": "\n".join(["image,label", *rows])})
    for path in (tmp_path / "blood_test.csv", zipped(tmp_path / "test_crawl.zip", inside("owl,tern"))):
        assert Counter(load_crawl(path, tmp_path / "run").training["label"]) == {"owl": 4, "tern": 4}


def test_a_users_table_with_an_original_label_is_not_taken_for_an_export(tmp_path):
    save(tmp_path / "data", inside("owl,tern"))
    rows = [f"{name},{['owl', 'tern'][n % 2]},{name.split('/')[0]}" for n, name in enumerate(inside("owl,tern"))]
    save(tmp_path / "data", {"train_labels.csv": "\n".join(["image,label,original_label", *rows])})
    assert load_crawl(tmp_path / "data", tmp_path / "run").training["label"].tolist() == ["owl", "tern"] * 4


def test_tables_in_each_folder_may_use_the_same_bare_names(tmp_path):
    save(tmp_path / "data", inside("day1,day2"))
    table = "\n".join(["file_name,label", *(f"p{n}.jpg,{['owl', 'tern'][n % 2]}" for n in range(1, 5))])
    save(tmp_path / "data", {"day1/metadata.csv": table, "day2/metadata.csv": table})
    assert sorted(load_crawl(tmp_path / "data", tmp_path / "run").training["image"]) == inside("day1,day2")


def test_a_caption_file_leaves_the_tables_other_captions(tmp_path):
    save(tmp_path / "data", inside("owl,tern"))
    table = "\n".join(["file_name,caption", *(f"{name},listed" for name in inside("owl,tern"))])
    save(tmp_path / "data", {"metadata.csv": table, "owl/p1.txt": "its own"})
    found = load_crawl(tmp_path / "data", tmp_path / "run").training["description"]
    assert Counter(found) == {"its own": 1, "listed": 7}
