"""Downloading and distilling a model, starting from an empty cache."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from etl.labels.relatedness import cache
from safro.errors import DownloadError, SettingsError
from safro.lake.manifest import Manifest
from tests.support.logs import get_day, get_time, read_table, write_csv

HUGE_TIMEOUT_S = 1_500_000_000
# What release e7368b4 stored in `Manifest.relatedness` for the default model.
DEFAULT_FINGERPRINT = "8f7451ae1fde4bab"


@pytest.fixture
def save_model(tmp_path, monkeypatch):
    """Empty the caches, and return a function that saves an untrained encoder to a directory."""
    from tokenizers import Tokenizer, models, processors
    from transformers import BertConfig, BertModel

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", tmp_path / "hub")
    words = ["[CLS]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    size = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8}

    def save_to_directory():
        BertModel(BertConfig(vocab_size=len(words), **size)).save_pretrained(tmp_path / "model")
        tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
        return str(tmp_path / "model")

    return save_to_directory


@pytest.fixture
def local_hub(save_model, monkeypatch):
    """Serve one model on loopback, with a new connection for each request."""
    directory, requested_paths = Path(save_model()), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.content = (directory / self.path.rpartition("/")[2]).read_bytes()
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        yield directory, requested_paths
        server.shutdown()


def test_model_is_downloaded_once_despite_huge_timeouts(local_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", HUGE_TIMEOUT_S)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", HUGE_TIMEOUT_S)
    directory, requested_paths = local_hub
    path, fingerprint = cache.prepare_vectors("owner/model")
    assert path.is_relative_to(directory.parent)
    assert fingerprint == cache.prepare_vectors(str(directory))[1]
    assert {name.rpartition("/")[2] for name in requested_paths} >= set(cache.MODEL_FILES)
    requested_paths.clear()
    assert cache.prepare_vectors("owner/model") == (path, fingerprint)
    assert not requested_paths


def test_directory_is_distilled_once_and_again_after_a_change(save_model):
    directory = save_model()
    path, fingerprint = cache.prepare_vectors(directory)
    written_ns = path.stat().st_mtime_ns
    assert cache.prepare_vectors(directory) == (path, fingerprint)
    assert path.stat().st_mtime_ns == written_ns
    assert np.load(path)["table"].any()
    assert cache.prepare_vectors(save_model())[1] != fingerprint


@pytest.mark.parametrize("name", ["", "absent"])
def test_missing_model_files_raise_settings_error(tmp_path, name):
    with pytest.raises(SettingsError, match=r"labels\.model"):
        cache.prepare_vectors(str(tmp_path / name))


def test_unreachable_hub_raises_download_error(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = subprocess.run(
            [sys.executable, "-c", f"import {cache.__name__} as c; c.prepare_vectors('a/b@v1')"],
            env=os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
    assert f"{DownloadError.__module__}.DownloadError" in result.stderr


@pytest.mark.slow
@pytest.mark.ci
def test_default_label_succeeds_with_empty_hf_home(tmp_path):
    rows = [("ann", get_time(0), "cheap flights"), ("ann", get_time(0, 20), "low cost airline")]
    log, lake = write_csv(tmp_path / "log.csv", rows), tmp_path / "lake"
    arguments = ["label", log, "--lake", lake, "--through", str(get_day(0))]
    result = subprocess.run(
        [sys.executable, "-m", "safro_cli", *arguments],
        env=os.environ | {"HF_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert list((tmp_path / "home" / "assets").rglob("vectors-*.npz"))
    assert Manifest.read(str(lake)).relatedness == DEFAULT_FINGERPRINT
    assert [row["reformulated"] for row in read_table(lake, "labels")] == [True, False]
