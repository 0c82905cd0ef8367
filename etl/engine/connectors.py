"""Hadoop's connector for each object store, set to the identity that the Python clients use.

No secret is put in Spark's properties, which are logged and sent to executors.
"""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from safro.lake import s3, storage

_AZURE_TOKEN_PROVIDERS = "org.apache.hadoop.fs.azurebfs.oauth2"


class _Connector(NamedTuple):
    package: str
    create_hadoop_conf: Callable[[], dict[str, str]]


def list_packages(locations: Iterable[str]) -> list[str]:
    """Return the Maven packages that Spark needs for the resolved `locations`."""
    return [connector.package for connector in _select_connectors(locations)]


def create_spark_conf(locations: Iterable[str]) -> dict[str, str]:
    """Return the Spark properties with which it reaches the resolved `locations`."""
    return {
        f"spark.hadoop.{name}": value
        for connector in _select_connectors(locations)
        for name, value in connector.create_hadoop_conf().items()
    }


def to_spark_path(location: str) -> str:
    """Return the Hadoop URI of a resolved location."""
    match storage.get_scheme(location):
        case "file":
            return f"file:{location}"
        case "s3":
            return location.replace("s3", "s3a", 1)
        case "abfss" if os.getenv("AZURE_STORAGE_ENDPOINT", "").startswith("http://"):
            return location.replace("abfss", "abfs", 1)  # the second "s" forces TLS
    return location


def _select_connectors(locations: Iterable[str]) -> list[_Connector]:
    schemes = set(map(storage.get_scheme, locations))
    return [connector for scheme, connector in _CONNECTORS.items() if scheme in schemes]


def _create_s3_conf() -> dict[str, str]:
    """S3A's own credential chain skips profiles and web identity, so the SDK's replaces it."""
    identity = s3.resolve_identity()
    conf = {
        "fs.s3a.aws.credentials.provider": (
            "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider"
        ),
        "fs.s3a.endpoint.region": identity.region,
    }
    if identity.endpoint:
        conf |= {"fs.s3a.endpoint": identity.endpoint, "fs.s3a.path.style.access": "true"}
    return conf


def _create_azure_conf() -> dict[str, str]:
    conf = {f"fs.azure.{name}": value for name, value in _select_azure_credential().items()}
    if (endpoint := urlsplit(os.getenv("AZURE_STORAGE_ENDPOINT", ""))).scheme == "http":
        conf |= {
            "fs.azure.abfs.endpoint": endpoint.netloc,
            "fs.azure.always.use.https": "false",
            "fs.azure.networking.library": "JDK_HTTP_URL_CONNECTION",  # the default needs TLS
        }
    return conf


def _select_azure_credential() -> dict[str, str]:
    """ABFS has no credential chain, so this follows the order of Rust's `object_store`.

    Hadoop replaces `${env.NAME}` by the variable's value, in each JVM.
    """
    if os.getenv("AZURE_STORAGE_ACCOUNT_KEY"):
        return {"account.auth.type": "SharedKey", "account.key": "${env.AZURE_STORAGE_ACCOUNT_KEY}"}
    tenant = os.getenv("AZURE_TENANT_ID", "")
    authority = os.getenv("AZURE_AUTHORITY_HOST", "https://login.microsoftonline.com").rstrip("/")
    oauth = {"client.id": os.getenv("AZURE_CLIENT_ID", ""), "msi.tenant": tenant}
    if token_file := os.getenv("AZURE_FEDERATED_TOKEN_FILE"):
        provider = "WorkloadIdentityTokenProvider"
        oauth |= {"token.file": token_file, "msi.authority": authority}
    elif os.getenv("AZURE_CLIENT_SECRET"):
        provider = "ClientCredsTokenProvider"
        oauth["client.secret"] = "${env.AZURE_CLIENT_SECRET}"
        oauth["client.endpoint"] = f"{authority}/{tenant}/oauth2/token"
    elif os.getenv("AZURE_STORAGE_SAS_TOKEN"):
        return {"account.auth.type": "SAS", "sas.fixed.token": "${env.AZURE_STORAGE_SAS_TOKEN}"}
    else:
        provider = "MsiTokenProvider"
    return {
        "account.auth.type": "OAuth",
        "account.oauth.provider.type": f"{_AZURE_TOKEN_PROVIDERS}.{provider}",
        **{f"account.oauth2.{name}": value for name, value in oauth.items() if value},
    }


def _create_google_conf() -> dict[str, str]:
    """The connector's default is the metadata server alone."""
    return {"fs.gs.auth.type": "APPLICATION_DEFAULT"}


_CONNECTORS = {
    "s3": _Connector("org.apache.hadoop:hadoop-aws:3.5.0", _create_s3_conf),
    "abfss": _Connector("org.apache.hadoop:hadoop-azure:3.5.0", _create_azure_conf),
    "gs": _Connector("org.apache.hadoop:hadoop-gcp:3.5.0", _create_google_conf),
}
