"""Downloading a model and distilling it once, so that later runs need no network and no torch."""

import hashlib
import io
from http import HTTPStatus
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, constants

from etl.labels.relatedness.settings import DEFAULT_MODEL
from safro.digest import digest_values
from safro.errors import DownloadError, SettingsError
from safro.lake import storage

# Increment when `distil_model` changes, so that lakes labelled with the old vectors notice.
DISTILLATION_VERSION = "1"
MODEL_FILES = ("config.json", "tokenizer.json", "model.safetensors")

# poll(2) takes its timeout as 32-bit milliseconds, so one of over 24 days raises OverflowError.
_MAX_TIMEOUT_S = 86_400
_PINNED_REVISIONS = {DEFAULT_MODEL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"}
_ALTERNATIVES = (
    f"Set labels.model to a directory that holds {', '.join(MODEL_FILES)}, "
    "or set labels.related=lexical, which needs no model."
)


def prepare_vectors(model: str) -> tuple[Path, str]:
    """Return the file of a model's token vectors, and the fingerprint of the model's files."""
    directory = Path(model).expanduser().resolve()
    identity: list[object] = [DISTILLATION_VERSION, model]
    if directory.is_dir() or model.startswith(("/", ".", "~")):
        if missing := [name for name in MODEL_FILES if not (directory / name).is_file()]:
            raise SettingsError(f"labels.model: {directory} lacks {missing[0]}. {_ALTERNATIVES}")
        stats = [(directory / name).stat() for name in MODEL_FILES]  # distil again after a change
        identity[1:] = [str(directory), [(stat.st_size, stat.st_mtime_ns) for stat in stats]]
    cache_directory = cached_assets_path("safro", assets_dir=constants.HF_ASSETS_CACHE)
    path = cache_directory / f"vectors-{digest_values(*identity)}.npz"
    if not path.exists():
        source = directory if directory.is_dir() else _download_model(model)
        storage.write_bytes(str(path), _build_vectors_file(source))
    with np.load(path) as stored:
        return path, str(stored["fingerprint"])


def _download_model(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    # The environment sets these, and they take precedence over the arguments of hf_hub_download.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)
    name, _, revision = model.partition("@")
    revision = revision or _PINNED_REVISIONS.get(name, "main")
    try:
        paths = [hf_hub_download(name, file, revision=revision) for file in MODEL_FILES]
    except Exception as error:  # the hub's client and its HTTP library share no narrower base
        status = getattr(getattr(error, "response", None), "status_code", None)
        is_permanent = status in (
            HTTPStatus.UNAUTHORIZED,
            HTTPStatus.FORBIDDEN,
            HTTPStatus.NOT_FOUND,
        )
        cause = str(error).strip().partition("\n")[0]
        raise (SettingsError if is_permanent or isinstance(error, ValueError) else DownloadError)(
            f"Cannot download labels.model {model!r} from the Hugging Face Hub: {cause}\n"
            + _ALTERNATIVES
        ) from None
    return Path(paths[0]).parent


def _build_vectors_file(directory: Path) -> bytes:
    from etl.labels.relatedness.distil import distil_model

    try:
        tokenizer, table = distil_model(directory)
    except Exception as error:  # tokenizers, safetensors and transformers share no narrower base
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(
            f"labels.model: {directory} is not a sentence encoder: {cause}\n{_ALTERNATIVES}"
        ) from None
    buffer = io.BytesIO()
    np.savez(
        buffer,
        table=table,
        tokenizer=np.frombuffer(tokenizer.to_str().encode(), dtype=np.uint8),
        fingerprint=_compute_fingerprint(directory),
    )
    return buffer.getvalue()


def _compute_fingerprint(directory: Path) -> str:
    """Hash the model's files, not the vectors, whose last bits depend on the processor."""
    digest = hashlib.sha256(DISTILLATION_VERSION.encode())
    for name in MODEL_FILES:
        with (directory / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
