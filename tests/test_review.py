"""Decisions, the server's guards, and what is learnt. The page itself is in test_report.py."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK, picture, write_crawl
from made_up import clouds
from notebook_tools import NBS, execute, printed
from sklearn.preprocessing import normalize

from webvision_nb import UserError, export_data, load_crawl, run_recipe, score_arrays, score_crawl
from webvision_nb.filter.learning import gather_clues, learn_from, next_questions
from webvision_nb.filter.overrules import adopt_overrules, current_overrules, record_merge, with_current_merges
from webvision_nb.review.review import review_run
from webvision_nb.review.server import make_app
from webvision_nb.review.session import Review


@pytest.fixture
def crawl(tmp_path):
    """Twelve pictures in three classes. The first is also a `dog`, and the second row is there twice."""
    table = write_crawl(tmp_path / "data", ["cat", "dog", "fox"] * 4)
    pd.concat([table, table[:1].assign(label="dog"), table[1:2]]).to_csv(tmp_path / "data/train.csv", index=False)
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    score_crawl(crawl, "probe", every_row=True, **QUICK)
    return crawl


def adopt(crawl, *lines):
    path = crawl.root.parent / "mine.csv"
    path.write_text("\n".join(["image,label,decision,new_label", *lines]))
    adopt_overrules(crawl, path)
    return current_overrules(crawl)["decision"].to_dict()


def exported(crawl, name):
    export_data(crawl.run.folder, crawl.root.parent / name)
    table = pd.read_csv(crawl.root.parent / name)
    return set(zip(table["image"].str.extract(r"(\d+)\.png")[0].astype(int), table["label"], strict=True))


def test_a_file_adds_to_the_earlier_ones_and_undoing_is_explicit(crawl):
    adopt(crawl, "img/2.png,fox,drop,", "img/3.png,cat,drop,")
    assert adopt(crawl, "img/3.png,cat,keep,", "img/4.png,,relabel,fox") == {2: "drop", 3: "keep", 4: "relabel"}
    assert adopt(crawl) == {2: "drop", 3: "keep", 4: "relabel"}
    assert adopt(crawl, "img/2.png,fox,undo,") == {3: "keep", 4: "relabel"}
    with pytest.raises(UserError, match="Unknown new_label"):
        adopt(crawl, "img/3.png,cat,drop,", "img/5.png,fox,relabel,cow")
    with pytest.raises(UserError, match="Unknown class to merge"):
        adopt(crawl, "img/3.png,cat,drop,", ",fox,merge,dog", ",cat,merge,cow")
    assert adopt(crawl) == {3: "keep", 4: "relabel"} and with_current_merges(crawl) is crawl


def test_a_decision_leaves_the_rest_of_a_handwritten_file(crawl):
    path = crawl.run.folder / "overrules.csv"
    path.write_text("image,decision,note\nimg/0.png,drop,both labels\nimg/2.png,drop,blurred\ngone.png,drop,later\n")
    Review(crawl.run.folder).decide([(0, "keep", "")])
    assert current_overrules(crawl)["decision"].to_dict() == {0: "keep", 2: "drop", 12: "drop"}
    assert "blurred" in path.read_text() and "gone.png" in path.read_text()


def test_two_writers_lose_nothing(crawl):
    reviews = [Review(crawl.run.folder) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: [reviews[n].decide([(row, "drop", "")]) for row in range(n, 12, 2)], range(2)))
    assert reviews[0].find(pile="decided", order="lowest").size == 12


def test_an_export_follows_the_decisions_and_their_undoing(crawl):
    review, before = Review(crawl.run.folder), exported(crawl, "before.csv")
    review.decide([(0, "drop", ""), (1, "keep", ""), (2, "relabel", "cat"), (3, "unsure", "")])
    assert exported(crawl, "decided.csv") == before - {(0, "cat"), (2, "fox")} | {(1, "dog"), (2, "cat")}
    review.learn()
    assert pd.read_parquet(crawl.run.folder / "scores.parquet")["overruled"].sum() == 3  # not the repeat of row 1
    review.decide([(row, "undo", "") for row in range(4)])
    review.learn()
    assert exported(crawl, "undone.csv") == before


def test_merged_classes_are_one_class_from_then_on_and_can_be_parted(crawl):
    review = Review(crawl.run.folder)
    review.decide([(0, "keep", ""), (12, "drop", ""), (2, "relabel", "cat"), (3, "drop", "")])
    review.merge("cat", "dog")
    assert {0, 1, 2} <= set(review.find("dog")) and "cat" not in {label for _, label in exported(crawl, "a.csv")}
    for label, target, problem in (("dog", "cat", "already part"), ("fox", "dog", "two classes")):
        with pytest.raises(UserError, match=problem):
            review.merge(label, target)
    merged = with_current_merges(crawl)
    assert merged.classes == ["dog", "fox"] and len(merged.training) == 14
    decided = current_overrules(merged).set_index("image")[["decision", "new_label"]]
    assert decided.loc[["img/0.png", "img/2.png"]].to_numpy().tolist() == [["keep", ""], ["relabel", "dog"]]

    score_crawl(merged, "probe", **QUICK)
    review = Review(crawl.run.folder)
    review.merge("cat", "")
    assert len(review.find(pile="decided")) == 3
    parted = with_current_merges(merged)
    assert parted.classes == crawl.classes and current_overrules(parted)["decision"][[0, 12]].tolist() == [
        "keep",
        "drop",
    ]


def test_a_decision_on_a_merged_row_outlasts_the_merge_and_travels(crawl, tmp_path):
    Review(crawl.run.folder).merge("fox", "dog")
    score_crawl(merged := with_current_merges(crawl), "probe", **QUICK)
    review = Review(crawl.run.folder)
    review.decide([(5, "drop", "")])  # a fox, which is now shown as a dog
    adopt_overrules(other := load_crawl(crawl.root, tmp_path / "other"), crawl.run.folder / "overrules.csv")
    review.merge("fox", "")
    for one in (with_current_merges(merged), other, with_current_merges(other)):
        assert current_overrules(one)["decision"].to_dict() == {5: "drop"}
    record_merge(parted := with_current_merges(merged), "fox", "cat")
    assert current_overrules(with_current_merges(parted))["decision"].to_dict() == {5: "drop"}


@pytest.mark.parametrize("line", [",fox,merge,Dog", ",fox,merge,dgo", ",Fox,merge,dog"])
def test_a_misspelt_merge_stops_the_run(crawl, line):
    (crawl.run.folder / "overrules.csv").write_text(f"image,label,decision,new_label\n{line}")
    with pytest.raises(UserError, match="class to merge in overrules.csv"):
        load_crawl(crawl.root, crawl.run.folder)


def test_a_handwritten_undo_cancels_only_the_lines_before_it(crawl):
    lines = [",fox,merge,dog", "img/2.png,fox,drop,", "img/3.png,cat,undo,", "img/4.png,dog,drop,"]
    lines += [",fox,undo,", "img/2.png,fox,undo,", "img/3.png,cat,keep,", "img/5.png,fox,drop,", "img/5.png,,undo,"]
    (crawl.run.folder / "overrules.csv").write_text("\n".join(["image,label,decision,new_label", *lines]))
    assert load_crawl(crawl.root, crawl.run.folder).classes == crawl.classes
    assert current_overrules(crawl)["decision"].to_dict() == {3: "keep", 4: "drop"}


def test_deleting_the_decisions_reaches_the_export(crawl):
    before = exported(crawl, "before.csv")
    adopt(crawl, *(f"img/{number}.png,,drop," for number, _ in sorted(before)[-3:]))
    score_crawl(crawl, "probe", every_row=True, **QUICK)
    assert not set(sorted(before)[-3:]) & exported(crawl, "decided.csv")
    (crawl.run.folder / "overrules.csv").unlink()
    assert set(sorted(before)[-3:]) <= exported(crawl, "after.csv")


def test_only_a_whole_round_counts_as_asked(crawl):
    review = Review(crawl.run.folder)
    *rows, last = review.questions().tolist()
    review.decide([(row, "keep", "") for row in rows])
    assert (current_overrules(crawl)["asked"] == "").all()
    review.decide([(last, "unsure", "")])
    assert (current_overrules(crawl)["asked"] == "yes").all()
    review.learn()
    assert review.questions().size == 0


def test_decisions_on_measured_rows_teach_nothing(tiny_data, tmp_path):
    crawl = load_crawl(tiny_data, tmp_path)
    crawl = load_crawl(crawl.training[["image", "label"]][:400], tmp_path, root=tiny_data)
    before, review = score_crawl(crawl, "probe", **QUICK)["score"], Review(tmp_path)
    for use, teaches in (("test", False), ("train", True)):
        review.decide([(int(row), "keep" if row % 2 else "drop", "") for row in crawl.rows(use)[:20]])
        after = score_crawl(crawl, "probe", **QUICK)
        assert (after["score"] != before)[~after["overruled"]].any() == teaches


def test_the_recipe_trains_on_merged_classes_and_learnt_scores(tiny_data, tmp_path):
    shutil.copytree(tiny_data / "images", tmp_path / "data/images")
    table = pd.read_csv(tiny_data / "train.csv")[["image", "label"]][:200]
    table.to_csv(tmp_path / "data/train.csv", index=False)
    lines = table[:30].assign(decision=["keep", "drop"] * 15).drop_duplicates("image")
    merge = pd.DataFrame([{"label": "bag", "decision": "merge", "new_label": "coat"}])
    pd.concat([lines, merge]).to_csv(tmp_path / "mine.csv", index=False)
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    result = run_recipe(
        crawl, "resnet18", encoder="resnet18", signals="probe", overrules=tmp_path / "mine.csv", device="cpu"
    )
    assert "bag" in crawl.classes and "bag" not in set(result.cleaned["label"])
    assert Review(tmp_path / "run").model["confusion"]


@pytest.fixture(scope="module")
def blind():
    """Scores from features that hide a kind of wrong row, and clues that show it."""
    points, given, truth = clouds(0, gap=3.5, noise=0.15)
    rng = np.random.default_rng(1)
    hidden = (rng.random(len(given)) < 0.5) & (given == 0)
    scores = score_arrays(given, features=points + rng.normal(size=points.shape))
    points[:, -1] += 6 * hidden
    return scores, gather_clues(scores, {"x": normalize(points)}), (given == truth) & ~hidden


def answered(rows, right, asked):
    return pd.DataFrame({"decision": np.where(right[rows], "keep", "drop"), "asked": asked}, rows)


def mistakes_left(scores, decisions, right):
    return (scores["keep"] != right).drop(decisions.index).sum()


def test_answers_mend_other_rows(blind):
    (scores, clues, right), every = blind, np.ones(len(blind[0]), bool)
    decisions = answered(np.zeros(0, int), right, "yes")
    assert learn_from(scores, clues, decisions, every) is scores
    for _ in range(8):
        decisions = pd.concat([decisions, answered(next_questions(scores, clues, decisions, every), right, "yes")])
    assert decisions.index.is_unique
    learnt = learn_from(scores, clues, decisions, every)
    assert mistakes_left(learnt, decisions, right) < 0.85 * mistakes_left(scores, decisions, right)


@pytest.mark.parametrize("habit", ["corrects", "only drops", "only keeps"])
def test_one_sided_decisions_do_not_turn_the_verdicts_round(blind, habit):
    scores, clues, right = blind
    noticed = {"corrects": scores["keep"] != right, "only drops": ~right, "only keeps": right & ~scores["keep"]}[habit]
    decisions = answered(np.flatnonzero(noticed)[:80], right, "")
    learnt = learn_from(scores, clues, decisions, np.ones(len(scores), bool))
    assert mistakes_left(learnt, decisions, right) < 1.15 * mistakes_left(scores, decisions, right)


@pytest.fixture
def client(crawl):
    return make_app(crawl.run.folder, "secret").test_client()


def test_the_token_and_the_host_are_checked(crawl, client):
    call, change = f"call/decide?sitting={crawl.folder.name}", {"changes": [[0, "drop", ""]]}
    for start in ("/", "/wrong/", "/sécret/"):
        for answer in (client.get(start), client.get(f"{start}original/0"), client.post(start + call, json=change)):
            assert answer.status_code in (403, 404) and b"img/" not in answer.data
    assert client.get("/secret/", headers={"Host": "elsewhere.example"}).status_code == 400
    assert client.post(f"/secret/{call}", data='{"changes": [[0, "drop", ""]]}').status_code == 415
    assert current_overrules(crawl).empty
    assert client.post(f"/secret/{call}", json=change, headers={"Host": "localhost:9"}).status_code == 200
    assert len(current_overrules(crawl)) == 1


def test_only_the_scored_pictures_are_served(crawl, client):
    assert client.get("/secret/original/2").data == (crawl.root / "img/2.png").read_bytes()
    assert client.get("/secret/thumbnail/2").mimetype == "image/webp"
    picture(99).save(crawl.root / "img/2.png")
    for path in (
        "original/2",
        "thumbnail/2",
        "original/14",
        "original/-1",
        "original/../train.csv",
        "static/review.css",
    ):
        assert client.get(f"/secret/{path}").status_code == 404


@pytest.mark.parametrize(
    "changes",
    [[[-1, "drop", ""]], [[14, "drop", ""]], [[0, "relabel", "cow"]], [[0, "burn", ""]], [[0, "drop"]], "all"],
)
def test_a_bad_decision_is_refused(crawl, client, changes):
    answer = client.post(f"/secret/call/decide?sitting={crawl.folder.name}", json={"changes": changes})
    assert answer.status_code == 400 and answer.json["error"] and current_overrules(crawl).empty


def test_a_page_from_before_the_crawl_changed_decides_nothing(crawl, client):
    pd.read_csv(crawl.root / "train.csv")[1:].to_csv(crawl.root / "train.csv", index=False)
    score_crawl(load_crawl(crawl.root, crawl.run.folder), "probe", **QUICK)
    answer = client.post(f"/secret/call/decide?sitting={crawl.folder.name}", json={"changes": [[0, "drop", ""]]})
    assert "Reload" in answer.json["error"] and b"13 training rows" in client.get("/secret/").data


def test_a_busy_port_and_an_unscored_folder_are_named(crawl, tmp_path):
    with review_run(crawl.run.folder) as server, pytest.raises(UserError, match="Choose another"):
        assert urlsplit(server.url).hostname == "127.0.0.1" and server.url in server._repr_html_()
        review_run(crawl.run.folder, port=urlsplit(server.url).port)
    with pytest.raises(UserError, match="holds no scores"):
        review_run(tmp_path / "nothing")
    assert not (tmp_path / "nothing").exists()


def test_the_command_serves_until_it_is_interrupted(crawl):
    code = f"from webvision_nb.cli import main; raise SystemExit(main(['review', {str(crawl.run.folder)!r}]))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            url = process.stdout.readline().split()[-1].decode()
            assert b"14 training rows" in urlopen(url).read()
        finally:
            process.send_signal(SIGINT)
        assert url.split("/")[-2].encode() not in process.stdout.read() and process.wait() == 0


def test_a_crawl_without_pictures_can_be_reviewed(tmp_path):
    table = pd.DataFrame({"image": [f"{n}.jpg" for n in range(60)], "label": ["a", "b"] * 30, "rank": range(60)})
    score_crawl(load_crawl(table, tmp_path / "run", root=tmp_path), "rank")
    review = Review(tmp_path / "run")
    review.decide([(row, "keep" if row < 30 else "drop", "") for row in review.questions().tolist()])
    review.learn()
    assert not review.summary()["can"]["like"] and review.cards([0])[0]["image"] == "0.jpg"


def test_the_notebook_shows_the_page(crawl, tmp_path):
    done = execute(NBS / "13_review.ipynb", tmp_path, run_dir=str(crawl.run.folder))
    assert "14 training rows" in printed(done) and "<iframe" in done.cells[-1].outputs[0]["data"]["text/html"]
