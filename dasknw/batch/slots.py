"""The moments that a cron line names in a time zone, and which of them is owed a run."""

import datetime as dt
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from cronsim import CronSim

CATCH_UP = dt.timedelta(days=7)
SECOND = dt.timedelta(seconds=1)


@dataclass(frozen=True)
class Slots:
    """Moments go in and come out in UTC, where they compare rightly across clock changes."""

    line: str
    timezone: str | None  # None is this machine's
    every_date: bool = False  # each date has its own output, so a later run does not replace it

    def local(self, moment: dt.datetime) -> dt.datetime:
        if self.timezone:
            return moment.astimezone(ZoneInfo(self.timezone))
        return moment.astimezone().replace(tzinfo=None)

    def after(self, moment: dt.datetime) -> dt.datetime:
        slots = (slot.astimezone(dt.UTC) for slot in CronSim(self.line, self.local(moment)))
        return next(slot for slot in slots if slot > moment)

    def latest(self, moment: dt.datetime) -> dt.datetime:
        backwards = CronSim(self.line, self.local(moment.replace(microsecond=0) + SECOND), True)
        slots = (slot.astimezone(dt.UTC) for slot in backwards)
        return next(slot for slot in slots if slot <= moment)

    def owed(self, done: dt.datetime, now: dt.datetime) -> dt.datetime | None:
        """Return the slot to run next, given that all up to `done` are settled."""
        latest = self.latest(now)
        if latest <= done:
            return None
        if not self.every_date:
            return latest
        first = self.local(self.after(max(done, now - CATCH_UP)))
        end_of_day = first.replace(hour=23, minute=59, second=59, fold=1).astimezone(dt.UTC)
        return min(latest, self.latest(end_of_day))
