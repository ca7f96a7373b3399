"""A text encoder is used with its own pooling and prompt."""

import numpy as np
import pandas as pd
import pytest
from conftest import CPU

from webvision_nb.core.store import Run
from webvision_nb.filter.text import TEXT_ENCODER, embed, embed_captions, embedding_match


@pytest.mark.parametrize(
    ("name", "prompts", "prefix"), [("own", {"query": "find: "}, "find: "), ("e5-small", None, "query: ")]
)
def test_pooling_and_prompt_are_the_models_own(tmp_path, name, prompts, prefix):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    modules = [Transformer(TEXT_ENCODER), Pooling(384, "cls"), Dense(384, 16)]
    model, texts = SentenceTransformer(modules=modules, prompts=prompts, device="cpu"), ["an owl at dusk", "terns"]
    model.save(str(tmp_path / name), create_model_card=False)
    expected = model.encode([prefix + text for text in texts], normalize_embeddings=True)
    assert np.allclose(embed(Run(tmp_path / "run"), texts, str(tmp_path / name), CPU)[:], expected, atol=1e-5)


def test_captions_are_matched_a_block_at_a_time(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    text = pd.Series(["an owl at dusk", "", "my new car", "an owl at dusk", "terns over the sea, " * 9, "owl"])
    glosses, labels, asked = ["owl", "car"], np.array([0, 0, 1, 1, 0, 1]), []
    vectors, meanings = embed_captions(Run(tmp_path), text, glosses, TEXT_ENCODER, CPU)
    read = type(vectors.stored).read
    monkeypatch.setattr(type(vectors.stored), "read", lambda self, rows: asked.append(len(rows)) or read(self, rows))
    monkeypatch.setattr("webvision_nb.filter.text.blocks", lambda rows, _: [slice(n, n + 2) for n in range(0, rows, 2)])
    model = SentenceTransformer(TEXT_ENCODER, device="cpu")
    cosines = model.similarity(model.encode(text.tolist()), model.encode(glosses)).numpy()
    cosines[1] = np.nan
    for labelling, found in zip(
        (labels, 1 - labels), embedding_match(vectors, meanings, labels, 1 - labels), strict=True
    ):
        assert np.allclose(found, cosines[np.arange(6), labelling], atol=0.01, equal_nan=True)
    assert asked == [2, 2, 2]
    assert np.array_equal(vectors.take(np.array([4, 1]))[:], vectors[:][[4, 1]], equal_nan=True)
