"""examples/quantized_accuracy.py, on a small seeded model."""

import numpy as np
from support import small_models
from support.arrays import Random
from support.examples import import_example


def test_it_gives_the_perplexity_and_small_errors():
    example, stored = import_example("quantized_accuracy"), small_models.stored_weights("llama")
    model = small_models.model_of("llama")
    weights = import_example("serving.model").make_weights(model, stored, "float32")
    tokens = Random().integers(40, 0, small_models.VOCABULARY - 1)
    logits = small_models.oracle_logits("llama", stored, tokens)[:-1]
    chances = logits[np.arange(39), tokens[1:]] - np.logaddexp.reduce(logits, -1)
    (plain, errors), (rough, _) = (example.read(model, weights, tokens, x) for x in (False, True))
    np.testing.assert_allclose([plain, rough], np.exp(-chances.mean()), rtol=0.05)
    assert plain != rough
    assert errors.min() > 1e-4 and errors.max() < 0.06
