import os
import subprocess
import sys

import pytest

from etl.tables import lease
from safro.lake import storage
from tests.support.s3_server import ACCESS_KEY, SECRET_KEY
from tests.support.small_lake import publish_user, read_users

pytestmark = pytest.mark.slow


def test_lease_is_acquired_after_lost_response(bucket, fault_proxy):
    holder, waiter = (lease.Lease(f"{bucket}/lost-response") for _ in range(2))
    assert holder.try_acquire(0)
    failures = iter([True])
    fault_proxy.should_fail = lambda method, path: method == "PUT" and next(failures, False)
    holder.confirm_ownership()
    assert next(failures, None) is None
    holder.confirm_ownership()
    assert not waiter.try_acquire(0)
    holder.release()
    assert waiter.try_acquire(0)
    waiter.release()


@pytest.mark.parametrize("failing_path", ["manifest.json", "_delta_log"])
def test_unavailable_store_exits_1(bucket, fault_proxy, cli_without_spark, failing_path):
    lake = f"{bucket}/outage"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://{fault_proxy.upstream}")
        publish_user(lake, "ann")
    fault_proxy.should_fail = lambda method, path: failing_path in path
    assert cli_without_spark("export", "activity", "--lake", lake).code == 1


def test_every_client_uses_the_aws_profile(bucket, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile team]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        f"region = us-east-1\nendpoint_url = {os.environ['AWS_ENDPOINT_URL']}\n"
    )
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    for user_id in ("ann", "bob"):  # through obstore, Arrow and deltalake
        lake = publish_user(f"{bucket}/profile", user_id, append=True)

    command = [sys.executable, "-m", "safro_cli", "vacuum", "--keep-days=0"]  # through S3A
    result = subprocess.run([*command, "--lake", lake.location], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(storage.walk_files(lake.get_path("activity", "day=2026-03-01"))) == 1
    assert read_users(lake) == ["ann", "bob"]
