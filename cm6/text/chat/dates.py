"""A conversation under a template that writes the date, as a curriculum from any day would have it."""

import datetime
from dataclasses import dataclass
from typing import Self

from cm6.text.chat.drafts import Draft

_DAYS = 3660  # back from tomorrow, on which a curriculum may have been prepared
# Two moments that differ in every part of the date, and one that differs from the first only in the time of day.
_ONE, _OTHER = datetime.datetime(2019, 1, 11), datetime.datetime(2120, 12, 22)
_LATER = _ONE.replace(hour=13, minute=37, second=42)


@dataclass(frozen=True)
class Dated:
    draft: Draft

    @classmethod
    def of(cls, draft: Draft) -> Self | None:
        """None if its text is the same at any time."""
        dated = cls(draft)
        return dated if draft.template.reads_date and len(set(map(dated._at, (_ONE, _OTHER, _LATER)))) > 1 else None

    def _at(self, moment: datetime.datetime) -> str:
        return self.draft.template.render(self.draft.conversation, now=moment)

    def on(self, day: str) -> str:
        return self._at(datetime.datetime.fromisoformat(day))

    def spellings(self) -> dict[str, str]:
        """Recent days, by how the text would spell them. Empty unless a day's spelling settles the whole text."""
        text, (form, *others) = self._at(_ONE), self.draft.template.formats
        if others or _ONE.strftime(form) not in text or text != self._at(_LATER):
            return {}
        tomorrow = datetime.date.today() + datetime.timedelta(1)
        days = (tomorrow - datetime.timedelta(back) for back in range(_DAYS))
        return {day.strftime(form): day.isoformat() for day in days}
