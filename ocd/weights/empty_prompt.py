"""CODA's registers: the embedding of the empty prompt by Stable Diffusion's text encoder."""

from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ocd.errors import UserError
from ocd.models.clip import TextEncoder
from ocd.weights.files import read_json, read_options, read_tensors
from ocd.weights.hub import File
from ocd.weights.names import convert_from_torch, make_identity_name_table

WEIGHTS = File("text_encoder/model.safetensors", ["text_encoder/model.fp16.safetensors"])
VOCABULARY = File("tokenizer/tokenizer.json", ["tokenizer/vocab.json"])
SETTINGS = File("tokenizer/tokenizer_config.json")
SPECIAL_TOKENS = File("tokenizer/special_tokens_map.json", optional=True)
FILES = [File("text_encoder/config.json"), WEIGHTS, VOCABULARY, SETTINGS, SPECIAL_TOKENS]
END_TOKEN = "<|endoftext|>"


def read_network(directory: Path) -> TextEncoder:
    options = read_options(
        directory / "text_encoder/config.json",
        defaults={
            "hidden_size": 512,
            "num_hidden_layers": 12,
            "num_attention_heads": 8,
            "intermediate_size": 2048,
            "vocab_size": 49408,
            "max_position_embeddings": 77,
        },
        fixed={"model_type": "clip_text_model", "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    )
    return TextEncoder(
        width=options["hidden_size"],
        depth=options["num_hidden_layers"],
        heads=options["num_attention_heads"],
        hidden=options["intermediate_size"],
        vocabulary=options["vocab_size"],
        length=options["max_position_embeddings"],
    )


def read_tokens(directory: Path, network: TextEncoder) -> Int[np.ndarray, " n"]:
    """Returns the BOS, EOS and padding ids from the tokenizer. SD 1.5's config has wrong ids."""
    settings = {"bos_token": "<|startoftext|>", "eos_token": END_TOKEN, "pad_token": END_TOKEN}
    for path in filter(Path.is_file, (directory / SETTINGS.name, directory / SPECIAL_TOKENS.name)):
        settings |= read_json(path)
    path = next(filter(Path.is_file, (directory / name for name in VOCABULARY.names)))
    content = read_json(path)
    try:
        ids = content if path.name == "vocab.json" else content["model"]["vocab"]
        start, end, padding = (
            ids[token if isinstance(token, str) else token["content"]]
            for token in (settings[f"{role}_token"] for role in ("bos", "eos", "pad"))
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{path.parent} is not a CLIP tokenizer ({error!r}).") from error
    if max(start, end, padding) >= network.vocabulary:
        raise UserError(f"{path.parent} has more tokens than the text encoder beside it.")
    length = min(int(settings.get("model_max_length", network.length)), network.length)
    return np.array([start, end] + [padding] * (length - 2))


def read_embedding(directory: Path, path: Path) -> Float[Array, "1 n d"]:
    """Returns the empty prompt's embedding. `path` is the text encoder's weights file."""
    network = read_network(directory)
    tokens = read_tokens(directory, network)[None]
    # Newer transformers leave out the prefix, and older ones store the positions 0, 1, 2, ...
    tensors = {name.removeprefix("text_model."): x for name, x in read_tensors(path).items()}
    tensors.pop("embeddings.position_ids", None)
    shapes = jax.eval_shape(network.init, jax.random.key(0), tokens)["params"]
    params = convert_from_torch(make_identity_name_table(shapes), tensors, shapes, str(path))
    params = jax.tree.map(lambda x: x.astype(np.float32), params)
    with jax.default_matmul_precision("float32"):  # CLIP's outlier activations need it
        return jax.jit(network.apply)({"params": params}, tokens)
