"""The DAGs' configuration, read from the SAFRO_* environment variables."""

import os
import shlex
import tomllib
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo


@dataclass(frozen=True)
class DagEnvironment:
    """docs/deployment.md explains each field. In a path, `{day}` stands for the day."""

    lake: str
    log: str
    feedback: str | None
    activity: str | None
    ready: str
    config: str | None
    timezone: str
    schedule: str
    first_day: date | None
    late_days: int
    command: list[str]
    alert_command: list[str]

    @classmethod
    def from_environment(cls) -> Self:
        """Return the deployment, or raise ValueError if a required variable is unset."""
        if missing := [name for name in ("SAFRO_LAKE", "SAFRO_LOG") if not os.getenv(name)]:
            raise ValueError(f"Set {' and '.join(missing)} for the DAG processor and the workers.")
        config, first_day = os.getenv("SAFRO_CONFIG"), os.getenv("SAFRO_FIRST_DAY")
        settings = tomllib.loads(Path(config).read_text("utf-8-sig")) if config else {}
        return cls(
            lake=os.environ["SAFRO_LAKE"],
            log=os.environ["SAFRO_LOG"],
            feedback=os.getenv("SAFRO_FEEDBACK"),
            activity=os.getenv("SAFRO_ACTIVITY"),
            ready=os.getenv("SAFRO_READY") or os.environ["SAFRO_LOG"],
            config=config,
            timezone=settings.get("timezone", "UTC"),
            schedule=os.getenv("SAFRO_SCHEDULE") or "0 3 * * *",
            first_day=date.fromisoformat(first_day) if first_day else None,
            late_days=int(os.getenv("SAFRO_LATE_DAYS") or 3),
            command=shlex.split(os.getenv("SAFRO_COMMAND") or "safro"),
            alert_command=shlex.split(os.getenv("SAFRO_ALERT", "")),
        )

    @property
    def lake_options(self) -> list[str]:
        return [f"--lake={self.lake}", *([f"--config={self.config}"] if self.config else [])]

    def get_last_complete_day(self, moment: datetime) -> date:
        """Return the last day that had ended at `moment`, in the lake's zone."""
        local = moment.astimezone(ZoneInfo(self.timezone))
        return date(local.year, local.month, local.day) - timedelta(days=1)

    def list_recent_paths(self, pattern: str, day: date) -> list[str]:
        """Return the paths of the `late_days` days before `day`, and then of `day`."""
        days = [day - timedelta(days=offset) for offset in range(self.late_days, -1, -1)]
        return list(dict.fromkeys(pattern.format(day=recent_day) for recent_day in days))
