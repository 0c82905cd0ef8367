"""The failures that a user can act on. Any other exception is a bug and keeps its traceback."""


class InputError(ValueError):
    """Invalid usage, settings or input, which a retry cannot cure. The command exits 2."""


class SettingsError(InputError):
    """A setting is unknown, out of range, or in conflict with the lake or the run."""


class LogFormatError(InputError):
    """An input file is missing, cannot be parsed, or lacks a required column."""


class InvalidRequestError(InputError):
    """An argument of `Ranker.rank` or `Decision.record` is invalid."""


class InsufficientDataError(InputError):
    """The lake has too few usable rows, days or users for the command."""


class LakeNotFoundError(InputError):
    """Nothing was ever published at the location."""


class LakeStateError(InputError):
    """The lake's files or promotion state do not allow the command."""


class ModelNotFoundError(InputError):
    """The run, or one of its artifacts, does not exist."""


class CorruptFileError(InputError):
    """A file that SaFRO wrote fails its checksum or its schema."""


class UnsupportedFormatError(InputError):
    """A later release wrote the file."""


class QualityError(RuntimeError):
    """A quality gate failed. The command exits 3."""


class TransientError(RuntimeError):
    """A failure that a retry could cure. The command exits 1."""


class LockError(TransientError):
    """The lake's lock was not acquired before the timeout, or was lost."""


class DownloadError(TransientError):
    """Maven or the model hub is unavailable."""
