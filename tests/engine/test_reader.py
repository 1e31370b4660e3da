"""A reader's log-probabilities are those of transformers, across the blocks and chunks that it works in."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from inferlab.engine import Reader
from inferlab.engine.placing import place
from support.models import SMOLLM, write_hybrid_model, write_model

pytestmark = pytest.mark.model

MODELS = {
    "llama": (write_model, "builtin"),
    "recurrent": (write_hybrid_model, "builtin"),
    "another architecture": (lambda folder: write_model(folder, "gemma"), "transformers"),
    "real weights": (lambda folder: SMOLLM, "builtin"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_it_gives_what_transformers_does(kind, tmp_path):
    write, core = MODELS[kind]
    model = write(tmp_path)
    assert place(model, "cpu")["core"] == core
    tokens = np.random.default_rng(0).integers(3, 500, 150 if model == SMOLLM else 1000).tolist()
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).numpy()
    with Reader(model, "cpu", core) as reader:
        abandoned = reader.logprobs(tokens, 1)
        next(abandoned)
        abandoned.close()
        for first in (1, len(tokens) * 7 // 10, len(tokens) - 1):
            found = np.stack(list(reader.logprobs(tokens, first)))
            np.testing.assert_allclose(found, expected[first - 1 :], atol=2e-3)
