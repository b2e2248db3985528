"""The turns of a chat, and which of them the model still sees."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

Messages = list[dict[str, str]]


@dataclass
class Turn:
    question: str
    answer: str = ""
    reasoning: str = ""

    def messages(self) -> Messages:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return [
            {"role": "user", "content": self.question},
            {"role": "assistant", "content": self.answer, **reasoning},
        ]


@dataclass
class Conversation:
    system: str | None = None
    turns: list[Turn] = field(default_factory=list)
    # The oldest turns, for which the context has no room. They are kept so that they can be saved.
    dropped: int = field(default=0, compare=False)

    def prompt(self, question: str, dropped: int) -> Messages:
        earlier = [message for turn in self.turns[dropped:] for message in turn.messages()]
        return [*earlier, {"role": "user", "content": question}]

    def turns_to_drop(self, question: str, fits: Callable[[Messages], bool]) -> int:
        """The fewest with which the prompt fits, or else all."""
        if self.dropped == len(self.turns) or fits(self.prompt(question, self.dropped)):
            return self.dropped
        return bisect.bisect_left(
            range(len(self.turns)),
            True,
            self.dropped + 1,
            key=lambda count: fits(self.prompt(question, count)),
        )
