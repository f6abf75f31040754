"""A long-running command's log: text, or with COORDINATOR_LOG_FORMAT=json, JSON Lines."""

import enum
import json
import logging
import os
from datetime import UTC, datetime
from typing import Any, TextIO

from coordinator.client.features import tracing
from coordinator.errors import ConfigurationError
from coordinator.logs import printable_lines
from coordinator.worker.execution.current import JobLogFilter
from coordinator.worker.job.attempt import log_fields


class LogLevel(enum.StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def start_logging(level: LogLevel, stream: TextIO | None = None) -> None:
    """Call it after importing an application, so that its own set-up of logging wins."""
    name = os.environ.get("COORDINATOR_LOG_FORMAT", "").strip().lower() or "text"
    if name not in ("text", "json"):
        raise ConfigurationError(f"COORDINATOR_LOG_FORMAT must be text or json, not {name!r}")
    handler = logging.StreamHandler(stream)
    handler.addFilter(JobLogFilter())
    handler.setFormatter(_Json() if name == "json" else _Text(datefmt="%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("coordinator").setLevel(level.name)


class _Text(logging.Formatter):
    """Escapes the records of the application and its libraries as well."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        job = vars(record)["job_id"]
        if job is not None and not text.startswith(f"job {job}"):
            text = f"job {job}: {text}"
        text = f"{self.formatTime(record, self.datefmt)} {record.levelname} {text}"
        return printable_lines(text)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: vars(record)[name] for name in log_fields(None)},
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        if tracing.is_on() and (context := tracing.carrier()):
            _, entry["trace_id"], entry["span_id"], _ = context["traceparent"].split("-")
        return json.dumps({k: v for k, v in entry.items() if v is not None}, default=str)
