import os

import pytest

from etl.engine import connectors

CONTAINER = "abfss://team@search.dfs.core.windows.net/lake"
SECRETS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_CLIENT_SECRET", "AZURE_STORAGE_SAS_TOKEN")


@pytest.fixture(autouse=True)
def clear_azure_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ((*SECRETS, "AZURE_FEDERATED_TOKEN_FILE"), "SharedKey"),
        ((*SECRETS[1:], "AZURE_FEDERATED_TOKEN_FILE"), "WorkloadIdentityTokenProvider"),
        (SECRETS[1:], "ClientCredsTokenProvider"),
        (SECRETS[2:], "SAS"),
        ((), "MsiTokenProvider"),
    ],
)
def test_azure_conf_selects_the_documented_credential_and_holds_no_secret(
    monkeypatch, variables, expected
):
    for name in variables:
        monkeypatch.setenv(name, "hidden" if name in SECRETS else "/token")
    conf = connectors.create_spark_conf([CONTAINER])
    assert expected in [value.rpartition(".")[2] for value in conf.values()]
    assert "hidden" not in str(conf)


def test_each_cloud_adds_its_connector_once():
    packages = connectors.list_packages(["/lake", "gs://a/log", "gs://b/log", CONTAINER])
    assert [package.split(":")[1] for package in packages] == ["hadoop-azure", "hadoop-gcp"]
    assert connectors.create_spark_conf(["/lake"]) == {}
    assert connectors.to_spark_path(CONTAINER) == CONTAINER
