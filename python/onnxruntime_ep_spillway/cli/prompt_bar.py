"""The bar that shows how much of a long prompt the model has read."""

from collections.abc import Iterable

from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

_UNSEEN_SECONDS = 0.5  # or it would flicker at each turn of a long chat, which comes from the cache


class PromptBar(Progress):
    def __init__(self, tokens: int) -> None:
        super().__init__(
            "{task.description}",
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            "tokens",
            TimeElapsedColumn(),
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.add_task("Reading the prompt", total=tokens)

    def get_renderables(self) -> Iterable[RenderableType]:
        yield self.make_tasks_table(task for task in self.tasks if (task.elapsed or 0) > _UNSEEN_SECONDS)
