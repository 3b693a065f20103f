"""Loads a model from Hugging Face, or from a folder in its format."""

import json
from pathlib import Path

import huggingface_hub
import safetensors.numpy
from tokenizers import CompiledTokenizer, Tokenizer

from serving.config import make_model
from serving.model import Model, Weights, make_weights

FILES = ("config.json", "tokenizer.json", "model.safetensors")


def _find_file(source: str, name: str) -> Path:
    if not Path(source).is_dir():
        return Path(huggingface_hub.hf_hub_download(source, name))
    if not Path(source, name).is_file():
        raise ValueError(f"the folder has no {name}")
    return Path(source, name)


def load(source: str, dtype: str) -> tuple[Model, Weights, CompiledTokenizer]:
    """The weights come last, so that a model of another kind is refused before their download."""
    model = make_model(json.loads(_find_file(source, "config.json").read_bytes()))
    tokenizer = Tokenizer.from_file(_find_file(source, "tokenizer.json")).compile()
    stored = safetensors.numpy.load_file(_find_file(source, "model.safetensors"))
    return model, make_weights(model, stored, dtype), tokenizer
