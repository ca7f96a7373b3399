"""A researcher's loss, passed to `train_model`."""

import importlib
import sys
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, QUICK

from webvision_nb import UserError, train_model
from webvision_nb.core.losses import summed_loss
from webvision_nb.core.method import own_method
from webvision_nb.core.sampling import Targets
from webvision_nb.train.train import gains_table


def label_power(logits, targets, q=0.7):
    return (1 - (logits.softmax(1) * targets).sum(1) ** q) / q


def scaled_ce(logits, targets, scale=1.0):
    return scale * F.cross_entropy(logits, targets, reduction="none")


def test_rows_are_weighted_after_a_loss_that_is_not_linear():
    logits, labels = torch.randn(4, 3, requires_grad=True), np.array([0, 1, 2, 0])
    weights = np.array([2, 0, 0.5, 1])
    total = summed_loss(logits, Targets(labels, 3, weights).dense(np.arange(4), 0, CPU), label_power)
    chances = logits.detach().softmax(1).numpy()[np.arange(4), labels]
    assert total.item() == pytest.approx(weights @ (1 - chances**0.7) / 0.7, rel=1e-5)
    total.backward()
    assert logits.grad.isfinite().all() and not logits.grad[1].any()


def test_a_loss_trains_is_reused_and_is_compared(tiny):
    train = partial(train_model, tiny, "resnet", epochs=1, publish=False, **QUICK)
    plain, own, halved = train(), train(loss=scaled_ce), train(loss=partial(scaled_ce, scale=0.5))
    first_losses = [model.history["loss"][0] for model in (plain, own, halved)]
    assert first_losses[1] == pytest.approx(first_losses[0], rel=0.05) and first_losses[2] < 0.7 * first_losses[0]
    assert train(loss=scaled_ce).folder == own.folder != halved.folder
    assert gains_table(tiny, plain, [own])["model"].tolist() == ["resnet-full-scaled_ce"]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (F.cross_entropy, "one differentiable value for each row"),
        (lambda logits, targets: logits[:, 0].detach(), "one differentiable value for each row"),
        ("mse", "Unknown loss"),
        (3, "Unknown loss"),
    ],
)
def test_an_unusable_loss_is_explained(tiny, loss, message):
    with pytest.raises(UserError, match=message):
        train_model(tiny, "resnet", loss=loss, epochs=1, publish=False, **QUICK)


SOURCE = """
import torch
LIMIT = 1
def helper(x): return x.clamp(max=LIMIT)  # a comment
def make(power):
    @torch.enable_grad()
    def loss(logits, targets, scale=2): return scale * helper(logits) ** power
    return loss
class Wrapped(torch.nn.Module):
    def __init__(self, inner, shift):
        super().__init__()
        self.inner, self.shift = inner, torch.tensor(shift)
    def forward(self, logits, targets): return self.inner(logits, targets) + self.shift
loss = Wrapped(make(3), 4.0)
"""


def test_every_edit_to_a_users_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    edits = [("a comment", "another"), ("LIMIT = 1", "LIMIT = 5"), ("max=", "min="), ("scale=2", "scale=6")]
    edits += [("make(3)", "make(7)"), ("4.0", "8.0"), ("+ self.shift", "- self.shift")]
    found = []
    for number, source in enumerate([SOURCE, *(SOURCE.replace(*edit) for edit in edits)]):
        (tmp_path / f"losses{number}.py").write_text(source)
        importlib.invalidate_caches()
        found.append(own_method(importlib.import_module(f"losses{number}").loss)["fingerprint"])
        del sys.modules[f"losses{number}"]
    assert found[0] == found[1] and len(set(found)) == len(edits)


@pytest.mark.parametrize("module", [{}, {"__name__": "__main__"}])
def test_a_function_with_no_source_or_with_any_global_is_never_stale(module):
    def found(source="def f(x): return [y + 1 for y in table]", **values):
        names = {"table": pd.DataFrame({"a": [1]}), **module, **values}
        exec(source, names)
        return own_method(names["f"])["fingerprint"]

    assert found() == found() != found("def f(x): return [y + 2 for y in table]")
    assert found() != found(table=pd.DataFrame({"a": [2]}))
    assert found("f = lambda x: x + 1") == found("f = lambda x: x + 1") != found("f = lambda x: x - 1")
    layer, lock = torch.nn.Linear(2, 2), threading.Lock()
    assert found(table=layer) == found(table=layer) != found(table=torch.nn.Linear(2, 2))
    assert found(table=lock) != found(table=lock)
