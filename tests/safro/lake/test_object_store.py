"""Lakes and logs on each cloud's emulator, without Spark."""

import base64
import multiprocessing
import os
import random
import socket
from urllib.request import Request, urlopen

import numpy as np
import pytest

from etl.ingest.files import list_files
from etl.ingest.text import open_decompressed
from etl.tables import lease
from safro import Ranker
from safro.errors import LockError, SettingsError
from safro.lake import storage
from tests.support.bundles import create_lake, set_served
from tests.support.small_lake import publish_user, read_users

pytestmark = pytest.mark.slow


@pytest.fixture(
    params=["bucket", pytest.param("azure_container", marks=pytest.mark.ci), "google_bucket"]
)
def root(request):
    return request.getfixturevalue(request.param)


def test_commits_publish_table_versions(root):
    for user_id in ("ann", "bob"):
        lake = publish_user(f"{root}/commits", user_id, append=True)
    assert read_users(lake) == ["ann", "bob"]
    assert read_users(lake, version=0) == ["ann"]


def test_lease_excludes_a_second_writer_until_it_expires(root, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_S", 3600)
    monkeypatch.setattr(lease, "EXPIRY_S", 2)
    stalled, second, third = (lease.Lease(f"{root}/contested") for _ in range(3))
    assert stalled.try_acquire(0)
    assert not second.try_acquire(0)
    assert second.try_acquire(10)
    with pytest.raises(LockError):
        stalled.confirm_ownership()
    second.release()
    assert third.try_acquire(0)
    third.release()


def test_ranker_loads_and_follows_a_remote_lake(root, tmp_path):
    lakes = [create_lake(f"{root}/models"), create_lake(tmp_path)]
    rankers = [Ranker.load(lake) for lake in lakes]
    for lake, ranker in zip(lakes, rankers, strict=True):
        set_served(lake, promoted="second")
        assert ranker.reload()
    scores = np.random.default_rng(0).random((20, len(rankers[0].objectives)))
    remote, local = (ranker.rank("red shoes", scores) for ranker in rankers)
    assert remote.model == "second"
    assert remote.weights.tolist() == local.weights.tolist()


def test_listing_and_deletion_match_a_local_directory(root, tmp_path):
    names = ["dt=1/a b.csv", "dt=1/_SUCCESS", "dt=1/part/é.csv", "dt=10/c.csv", "dt=1.csv"]

    def run_operations(directory):
        for name in names:
            storage.write_bytes(f"{directory}/{name}", b"" if "_" in name else name.encode())
        results = [
            [file.removeprefix(directory) for file in sorted(list_files(f"{directory}/{glob}"))]
            for glob in ("dt=1", "*/*.csv", "dt=1/_SUCCESS")
        ]
        results.append(sorted((i.base_name, i.size) for _, i in storage.walk_files(directory)))
        results.append([storage.read_bytes(f"{directory}/{name}") for name in names])
        storage.delete_path(f"{directory}/dt=1")
        storage.delete_files([f"{directory}/dt=1.csv", f"{directory}/missing"])
        results.append([storage.path_exists(f"{directory}/{n}") for n in ("dt=1", "dt=10", "dt")])
        return [*results, storage.list_names(directory), storage.list_names(f"{directory}/none")]

    assert run_operations(f"{root}/files") == run_operations(str(tmp_path))


@pytest.mark.ci
def test_multipart_file_reads_back_by_range(azure_container):
    content = b"header\n" * 2 + random.Random(0).randbytes(25 << 20)
    storage.write_bytes(f"{azure_container}/large", content)
    with open_decompressed(f"{azure_container}/large") as (file, _):
        file.seek(len(content) - 100)
        assert (file.read(1000), file.read(1000)) == (content[-100:], b"")
    assert storage.read_bytes(f"{azure_container}/large") == content


def test_directory_marker_is_not_a_file(google_bucket):
    for key in ("marked/", "marked/dt=1/", "marked/dt=1/a.csv"):
        url = f"{os.environ['GOOGLE_BASE_URL']}/team/{key}"
        urlopen(Request(url, b"", method="PUT")).close()
    directory = f"{google_bucket}/marked"
    assert [file for file, _ in storage.walk_files(directory)] == [f"{directory}/dt=1/a.csv"]
    assert list_files(directory) == [f"{directory}/dt=1/a.csv"]


@pytest.mark.ci
def test_wrong_key_exits_2_without_printing_it(azure_container, cli_without_spark, monkeypatch):
    wrong_key = base64.b64encode(b"another-key").decode()
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", wrong_key)
    result = cli_without_spark("status", "--lake", f"{azure_container}/lake")
    assert (result.code, "403" in result.stderr, wrong_key in result.stderr) == (2, True, False)


def test_unreachable_store_exits_1(azure_container, cli_without_spark, monkeypatch):
    with socket.socket() as unused:  # bound and not listening, so that it refuses connections
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://{}:{}".format(*unused.getsockname()))
        assert cli_without_spark("status", "--lake", f"{azure_container}/lake").code == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_read_in_a_forked_process_raises_instead_of_hanging(azure_container):
    location = f"{azure_container}/forked"
    storage.write_bytes(location, b"content")
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(SettingsError):
        pool.apply_async(storage.read_bytes, [location]).get(timeout=60)
