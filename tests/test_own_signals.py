"""A researcher's function is a signal like ours."""

from functools import partial

import numpy as np
import pytest

from webvision_nb import UserError, load_crawl, score_crawl
from webvision_nb.core.gold import read_gold, signal_table
from webvision_nb.train.training_set import choose_training_set


@pytest.fixture
def crawl(tiny_data, tmp_path):
    return load_crawl(tiny_data, tmp_path)


def hint(crawl, noise=0.3):
    return (read_gold(crawl).to_numpy() == "right") + noise * np.random.default_rng(0).normal(size=len(crawl.training))


def chance(crawl):
    return np.random.default_rng(1).random(len(crawl.training))


def test_it_is_weighed_by_its_worth_and_measured_beside_ours(crawl):
    ours = signal_table(crawl, score_crawl(crawl, "probe", preset="demo")).set_index("signal")["auroc"]
    scores = score_crawl(crawl, ["probe", hint, chance], preset="demo")
    worth = signal_table(crawl, scores).set_index("signal")["auroc"]
    assert worth["hint"] > 0.95 and 0.4 < worth["chance"] < 0.6 and worth["score"] > ours["score"]
    assert scores.attrs["trust"]["hint"] > 0 == scores.attrs["trust"]["chance"]


def test_training_follows_it_without_the_function(crawl):
    scores = score_crawl(crawl, hint, wrong_share=0.3, preset="demo")
    rows = choose_training_set(crawl, "keep").rows
    assert rows.tolist() == np.flatnonzero(scores["keep"] & (crawl.training["use"] == "train")).tolist()
    assert scores.attrs["signals"] == ["hint"] and (read_gold(crawl)[rows] == "right").mean() > 0.9


def test_other_arguments_give_other_values(crawl):
    first, second = (score_crawl(crawl, partial(hint, noise=noise), preset="demo")["hint"] for noise in (0.1, 2))
    assert first.std() < 1 < second.std()


def test_mistakes_are_named(crawl):
    def short(crawl):
        return [1, 2]

    def score(crawl):
        return chance(crawl)

    for signal, message in ((short, "has shape"), (score, "other names"), (lambda crawl: 0, "with def")):
        with pytest.raises(UserError, match=message):
            score_crawl(crawl, signal, preset="demo")
