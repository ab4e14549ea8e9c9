"""The server's log: a JSON object on each line of stderr."""

import datetime
import json
import logging
import re
import threading
import traceback

_OURS = "opyard"
_SECRETS = re.compile(r"(?<=://)[^\s/@]*:[^\s]*(?=@)|\bopy_[\w-]{16,}")


def start_logging(level: str) -> None:
    """Libraries are heard only from `warning` up."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    # Dask sets the levels of its own loggers.
    handler.addFilter(lambda record: record.name == _OURS or record.levelno >= logging.WARNING)
    ours = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(ours, logging.WARNING), force=True)
    logging.getLogger(_OURS).setLevel(ours)
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_failure


class JsonLines(logging.Formatter):
    """A record's `extra={"fields": ...}` become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": _SECRETS.sub("***", _message(record)),
            **getattr(record, "fields", {}),
        }
        if record.name != _OURS:
            line["logger"] = record.name
        if record.exc_info and (error := record.exc_info[1]):
            line["exceptions"] = _chain(error)
        return json.dumps(line)


def _message(record: logging.LogRecord) -> str:
    text = record.getMessage()
    # After its first line, asyncio prints the arguments and results of whatever failed.
    return text if record.name == _OURS else text.strip().partition("\n")[0]


def _chain(error: BaseException | None) -> list[dict[str, object]]:
    """An exception and its causes, without their messages, which may quote a caller's data."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    return [{"type": type(each).__name__, "stack": _stack(each)} for each in seen]


def _stack(error: BaseException) -> list[str]:
    frames = traceback.walk_tb(error.__traceback__)
    return [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames]


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    name = failure.thread.name if failure.thread else "unknown"
    logging.getLogger(_OURS).error("The thread %s failed.", name, exc_info=failure.exc_value)
