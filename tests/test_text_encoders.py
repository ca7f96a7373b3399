"""A text encoder is used with its own pooling and prompt."""

import numpy as np
import pytest
from conftest import CPU

from webvision_nb.core.store import Run
from webvision_nb.filter.text import TEXT_ENCODER, embed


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
