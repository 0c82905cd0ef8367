"""Distilling a sentence encoder into one static vector per token. No log is involved."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer

# Encoding all 250,000 tokens of a multilingual model takes minutes. Whole unaccented words and
# ideographs are encoded, with a sample of the rest; a linear map predicts the others.
ENCODED_TOKEN = re.compile("▁[a-z]{3,}|▁?[\u4e00-\u9fff]+")
SAMPLE_TOKENS = 4_000
RIDGE = 100.0
DIMENSIONS = 128
WHITENING = 0.35  # the power of the variance that each principal axis is divided by
# Tokenizers number their tokens roughly by frequency, so an id stands in for a Zipf rank.
ZIPF_OFFSET = 100
COMMON_TOKENS = 1_000

Matrix = NDArray[np.float32]


def distil_model(directory: Path) -> tuple[Tokenizer, NDArray[np.int8]]:
    """Return the model's tokenizer, and its token vectors [tokens, DIMENSIONS]."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids = np.arange(tokenizer.get_vocab_size())
    tokens = [tokenizer.id_to_token(i) or "" for i in range(len(ids))]
    scripts = np.array([_get_script(token) for token in tokens])
    scripts[list(tokenizer.get_added_tokens_decoder())] = ""
    frequency = (1 / (ids + ZIPF_OFFSET)).astype(np.float32)

    vectors = _encode_tokens(directory, tokenizer, tokens)
    vectors[scripts == ""] = 0
    # Otherwise any two queries in one script would look alike.
    for script in np.unique(scripts):
        members = scripts == script
        vectors[members] -= np.average(vectors[members], axis=0, weights=frequency[members])
    vectors = _project_on_principal_axes(vectors, frequency)
    vectors *= (ids / (ids + COMMON_TOKENS))[:, None]
    scale = 127 / np.quantile(np.abs(vectors), 0.9999)
    return tokenizer, np.rint(vectors * scale).clip(-127, 127).astype(np.int8)


def _get_script(token: str) -> str:
    """Return LATIN, CJK, DIGIT and so on; empty for punctuation."""
    letter = next((char for char in token if char.isalnum()), None)
    return unicodedata.name(letter, "").partition(" ")[0] if letter else ""


@torch.inference_mode()
def _encode_tokens(directory: Path, tokenizer: Tokenizer, tokens: list[str]) -> Matrix:
    """Return [tokens, hidden size]: the model's embedding of each token as a whole sentence."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModel.from_pretrained(
        directory, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    size = len(tokens)
    stride = max(size // SAMPLE_TOKENS, 1)
    encoded_ids = torch.tensor(
        [i for i in range(size) if i % stride == 0 or ENCODED_TOKEN.fullmatch(tokens[i])]
    )
    special_ids = torch.tensor(tokenizer.encode("").ids, dtype=torch.long).expand(
        len(encoded_ids), -1
    )
    sentences = torch.cat([special_ids[:, :1], encoded_ids[:, None], special_ids[:, 1:]], dim=1)
    encodings = torch.cat(
        [model(input_ids=batch).last_hidden_state.mean(dim=1) for batch in sentences.split(256)]
    )
    embeddings = model.get_input_embeddings().weight[:size]
    inputs = torch.layer_norm(embeddings, embeddings.shape[1:])
    inputs -= inputs[encoded_ids].mean(dim=0)
    gram = inputs[encoded_ids].T @ inputs[encoded_ids] + RIDGE * torch.eye(inputs.shape[1])
    vectors = inputs @ torch.linalg.solve(gram, inputs[encoded_ids].T @ encodings) + encodings.mean(
        0
    )
    vectors[encoded_ids] = encodings
    return vectors.numpy()


def _project_on_principal_axes(vectors: Matrix, frequency: Matrix) -> Matrix:
    covariance = (vectors.T * frequency) @ vectors
    variances, axes = np.linalg.eigh(covariance.astype(np.float64))
    variances = np.maximum(variances, variances[-1] * 1e-6)
    return vectors @ (axes / variances**WHITENING)[:, -DIMENSIONS:].astype(np.float32)
