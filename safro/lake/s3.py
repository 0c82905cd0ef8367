"""One S3 identity for every client: botocore resolves it, and the others are handed the result."""

import os
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from safro.errors import SettingsError, TransientError

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from botocore.session import Session
    from pyarrow.fs import S3FileSystem

DEFAULT_REGION = "us-east-1"
MAX_ATTEMPTS = 6


class S3Identity(NamedTuple):
    """Credentials that are valid now, and the server that they are for."""

    access_key: str
    secret_key: str
    session_token: str | None
    region: str
    endpoint: str | None

    def __repr__(self) -> str:
        return f"S3Identity(region={self.region!r}, endpoint={self.endpoint!r})"

    def to_object_store_options(self) -> dict[str, str]:
        """Return the options of Rust's `object_store`, which deltalake and obstore both use."""
        options = {
            "aws_access_key_id": self.access_key,
            "aws_secret_access_key": self.secret_key,
            "aws_session_token": self.session_token,
            "aws_region": self.region,
            "aws_endpoint": self.endpoint,
            "allow_http": str((self.endpoint or "").startswith("http://")).lower(),
        }
        return {name: value for name, value in options.items() if value}


def resolve_identity() -> S3Identity:
    """Return the identity that the AWS CLI would use. Temporary credentials are refreshed."""
    from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    try:
        session, credentials = _open_session(variables)
        frozen, profile = credentials.get_frozen_credentials(), session.get_scoped_config()
    except ProfileNotFound as error:
        raise SettingsError(f"AWS_PROFILE: {error}.") from None
    except (BotoCoreError, ClientError) as error:
        raise TransientError(f"Cannot obtain AWS credentials: {error}") from None
    return S3Identity(
        frozen.access_key,
        frozen.secret_key,
        frozen.token,
        os.getenv("AWS_REGION") or session.get_config_variable("region") or DEFAULT_REGION,
        os.getenv("AWS_ENDPOINT_URL_S3")
        or os.getenv("AWS_ENDPOINT_URL")
        or profile.get("endpoint_url"),
    )


@cache
def _open_session(variables: frozenset[tuple[str, str]]) -> tuple[Session, Credentials]:
    """`variables` is the cache key: botocore reads the environment itself."""
    from botocore.session import Session

    session = Session()
    if (credentials := session.get_credentials()) is None:
        raise SettingsError(
            "No AWS credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE, or run with an IAM role."
        )
    return session, credentials


@cache
def create_filesystem(identity: S3Identity) -> S3FileSystem:
    """Return Arrow's client for `identity`, shared so that its connections are reused."""
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

    return S3FileSystem(
        access_key=identity.access_key,
        secret_key=identity.secret_key,
        session_token=identity.session_token,
        region=identity.region,
        endpoint_override=identity.endpoint,
        retry_strategy=AwsStandardS3RetryStrategy(MAX_ATTEMPTS),
    )
