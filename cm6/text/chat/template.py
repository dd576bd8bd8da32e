"""A tokenizer's chat template, as a function of the conversation alone: its date is fixed, and it can't run forever."""

import datetime
import inspect
import re
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from cm6.errors import UserError
from cm6.tables import printable
from cm6.text.chat.conversations import Conversation
from cm6.text.chat.deadline import Overdue, within
from cm6.text.chat.messages import Message

MOST_SECONDS = 5  # of CPU time, for one rendering
LABEL = "cm6Label{}Here"

_LABELS = re.compile(LABEL.format(r"(\d+)"))
_CLOCK = "strftime_now"  # the function by which a template of transformers asks for the date
# transformers gives a template only plain data. So this goes before it, and looks each format up or asks for it.
_TIMES, _ASKING = "cm6_times", "cm6 lacks the time as "
_OWN_CLOCK = (
    f"{{% macro {_CLOCK}(format) %}}"
    f"{{{{ {_TIMES}[format] if format in {_TIMES} else raise_exception('{_ASKING}' ~ format) }}}}"
    "{% endmacro %}\n"
)


class Refusal(UserError):
    """The template raised an error."""


@dataclass(frozen=True)
class Template:
    tokenizer: Any  # of transformers
    now: datetime.datetime
    formats: set[str] = field(default_factory=set)  # of `strftime`, in which it has asked for the date so far

    @cached_property
    def _words(self) -> frozenset[str]:
        source = self.tokenizer.chat_template
        return frozenset(re.findall(r"\w+", source if isinstance(source, str) else " ".join(source.values())))

    def mentions(self, name: str) -> bool:
        """If not, it can't read an option or a field of that name."""
        return name in self._words

    @property
    def reads_date(self) -> bool:
        return self.mentions(_CLOCK)

    @cached_property
    def _reserved(self) -> set[str]:
        """A record may not set these, which would steer transformers and not the template."""
        own = set(inspect.signature(self.tokenizer.apply_chat_template).parameters) - {"documents"}
        return own | {"self", "messages", "conversations", _CLOCK, _TIMES}

    def takes(self, option: str) -> bool:
        return self.mentions(option) and option not in self._reserved

    def render(self, conversation: Conversation, prompting: bool = False, now: datetime.datetime | None = None) -> str:
        try:
            return within(MOST_SECONDS, partial(self._render, conversation, prompting, now or self.now))
        except Overdue:
            raise UserError(
                f"The chat template has run for {MOST_SECONDS} seconds on one conversation. Check its loops."
            ) from None
        except Exception as error:  # A template may raise anything.
            raise Refusal(f"The chat template refuses the conversation: {printable(str(error)):.300}") from error

    def _render(self, conversation: Conversation, prompting: bool, now: datetime.datetime) -> str:
        tools = conversation.get("tools")
        options = {name: value for name, value in conversation.get("options", {}).items() if self.takes(name)}
        options |= {"tokenize": False, "add_generation_prompt": prompting}
        while True:
            if self.reads_date:
                options["chat_template"] = _OWN_CLOCK + self.tokenizer.get_chat_template(tools=tools)
                options[_TIMES] = {form: now.strftime(form) for form in self.formats}
            try:
                return self.tokenizer.apply_chat_template(conversation["messages"], tools, **options)
            except Exception as error:
                if not str(error).startswith(_ASKING):
                    raise
                self.formats.add(str(error).removeprefix(_ASKING))


def labelled(message: Message, number: int) -> Message:
    """Before any spaces that a template may trim. An answer with no words has none, since templates test for that."""
    words = message["content"].rstrip()
    label = LABEL.format(number) if words or message["role"] != "assistant" else ""
    return message | {"content": words + label + message["content"][len(words) :]}


def without_labels(text: str) -> tuple[str, dict[int, int]]:
    """And where each stood, by its message.

    >>> without_labels("ab" + LABEL.format(7) + "c")
    ('abc', {7: 2})
    """
    pieces = _LABELS.split(text)
    places = accumulate(map(len, pieces[::2]))
    return "".join(pieces[::2]), dict(zip(map(int, pieces[1::2]), places, strict=False))
