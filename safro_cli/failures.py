"""Which exceptions end a command with one message, and with which exit code."""

import re
from typing import NamedTuple

from safro import errors
from safro.errors import InputError, QualityError, TransientError

EXIT_TRANSIENT, EXIT_INPUT, EXIT_QUALITY = 1, 2, 3

_SPARK_PACKAGES = ("py4j", "pyspark", "delta")
_STORAGE_PACKAGES = ("obstore", "deltalake", "_internal")
# How Arrow's, Rust's and Java's storage clients report a server error or a network failure.
_STORAGE_OUTAGE = re.compile(
    r"AWS Error (SERVICE_UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|NETWORK_CONNECTION|REQUEST_TIMEOUT)"
    r"|HTTP status 5\d\d|[Ss]tatus [Cc]ode: 5\d\d|error sending request"
)
# A traceback's last frame, and the exception that follows it.
_PYTHON_ERROR = re.compile(
    r'^  File "(?P<file>[^"]+)", line (?P<line>\d+).*\n(?:    .*\n)*'
    r"(?P<type>[A-Za-z_][\w.]*)(?:: (?P<message>(?:.+\n?)*))?",
    re.MULTILINE,
)
_JAVA_ERROR = re.compile(
    r"^(?:: |Caused by: )((?:\w+\.)+\w+)(?:: (\[[A-Z_.\d]+\])?(.*))?", re.MULTILINE
)
# Exceptions whose messages describe the environment and never a row.
_SAFE_TO_QUOTE = re.compile(
    r"(OutOfMemory|Memory|OS|Permission|FileNotFound|ModuleNotFound|Import|NoClassDefFound)Error$"
    r"|(ClassNotFound|FileNotFound|AccessDenied|Connect|UnknownHost|S3|SdkClient)Exception$"
)


class Failure(NamedTuple):
    message: str
    exit_code: int


def classify_failure(error: Exception) -> Failure | None:
    """Return the message and exit code, or None for a bug, whose traceback should be shown."""
    package, text = type(error).__module__.partition(".")[0], str(error)
    if isinstance(error, InputError) and (outage := _find_storage_outage(error.__context__)):
        return Failure(f"The object store is unavailable: {outage}", EXIT_TRANSIENT)
    if isinstance(error, QualityError):
        return Failure(text, EXIT_QUALITY)
    if isinstance(error, InputError):
        return Failure(text, EXIT_INPUT)
    if isinstance(error, TransientError):
        return Failure(text, EXIT_TRANSIENT)
    if isinstance(error, BrokenPipeError):
        return None  # click exits quietly when the reader of standard output has gone
    if "No space left on device" in text:
        message = "The disk is full. Nothing was published: free space and run again."
        return Failure(message, EXIT_TRANSIENT)
    if package in _SPARK_PACKAGES:
        return _classify_spark_failure(error)
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError):
        return Failure(text, EXIT_INPUT)
    if isinstance(error, OSError) or package in _STORAGE_PACKAGES:
        return Failure(text, EXIT_TRANSIENT)
    return None


def _find_storage_outage(error: BaseException | None) -> str | None:
    """Return the message of an outage in an exception's chain, which a reader may have wrapped."""
    while error is not None:
        if not isinstance(error, InputError) and (match := _STORAGE_OUTAGE.search(str(error))):
            return match[0]
        error = error.__context__
    return None


def _classify_spark_failure(error: Exception) -> Failure | None:
    """Spark's messages may quote rows, so only the cause's class and location are shown."""
    text = str(error)
    if damaged := re.search(r"FAILED_READ_FILE[^\]]*\].*?reading file (\S+?)\.\s", text):
        if outage := _STORAGE_OUTAGE.search(text):
            return Failure(f"Cannot read {damaged[1]}: {outage[0]}", EXIT_TRANSIENT)
        return Failure(f"Cannot read {damaged[1]}: it is damaged or missing.", EXIT_INPUT)
    # The JVM's message repeats the task's traceback after its own stack.
    if task_errors := list(_PYTHON_ERROR.finditer(text.partition("\n\tat ")[0])):
        task_error = task_errors[-1]
        name, message = task_error["type"], (task_error["message"] or "").strip()
        if name.startswith(f"{errors.__name__}."):
            if outage := _STORAGE_OUTAGE.search(text):
                return Failure(f"The object store is unavailable: {outage[0]}", EXIT_TRANSIENT)
            return classify_failure(getattr(errors, name.rpartition(".")[2])(message))
        cause = f"{name} at {task_error['file']}:{task_error['line']}"
    elif "Python worker exited unexpectedly" in text:
        name, message, cause = "", "", "a Python worker was killed, perhaps for lack of memory"
    elif java_errors := _JAVA_ERROR.findall(text):
        name, condition, message = java_errors[-1]
        cause = f"{name} {condition}".strip()
    else:
        name, message = type(error).__name__, text.partition("\n")[0]
        condition = re.match(r"\[[A-Z_.\d]+\]", message)
        cause = f"{name} {condition[0]}" if condition else name
        if name == "AnalysisException":  # raised from the query plan, before any row is read
            cause = message
        elif name in ("Py4JError", "Py4JNetworkError"):
            cause = "the JVM ended or did not answer"
    if _SAFE_TO_QUOTE.search(name):
        cause += f": {message.strip()}"
    return Failure(
        f"Spark failed: {cause.rstrip('.')}. "
        "For details, which may quote rows, add --set spark.log_file=PATH.",
        EXIT_TRANSIENT,
    )
