"""Made-up features for the tests of the score and the head."""

import numpy as np

from webvision_nb.filter.names import Prompts
from webvision_nb.filter.verdicts import Evidence


def clouds(seed, count=1500, classes=6, gap=5.0, noise=0.0, off_topic=0.0):
    """Features, given labels, and true classes, where -1 is none."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(classes, size=count)
    given = np.where(rng.random(count) < noise, (truth + rng.integers(1, classes, count)) % classes, truth)
    truth[rng.random(count) < off_topic] = -1
    width = max(32, classes)
    return gap * np.eye(classes, width)[truth] * (truth >= 0)[:, None] + rng.normal(size=(count, width)), given, truth


def named_crawl(shown, given, names, gap=6.0, seed=0, classes=None):
    """Evidence in a space where concept `n` lies along axis `n`, and so does its name.

    Row `i` shows the concept `shown[i]`. Class `k` is named after the concepts `names[k]`. From 32 up is everyday.
    """
    rng, axes, rows = np.random.default_rng(seed), np.eye(64, dtype=np.float32), np.arange(len(given))
    features = {encoder: gap * axes[shown] + rng.normal(size=(len(given), 64)) for encoder in ("text", "plain")}
    wordings = np.array([axes[name].reshape(-1, 64).sum(axis=0) for name in names])
    wordings /= np.linalg.norm(wordings, axis=1, keepdims=True)
    prompts = Prompts("text", wordings[None], axes[32:], np.zeros(len(names), bool))
    classes, wanted = classes or [f"class {k}" for k in range(len(names))], ["graph", "probe", "siglip"]
    return Evidence(np.asarray(given), classes, rows, rng.permutation(rows), wanted, features=features, prompts=prompts)
