"""Consoles and tables, as every command shows them."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def new_console(stderr: bool) -> Console:
    """With no markup, so that users' text stays text."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)  # nothing to fit, so no cell need be folded
    return console


def new_table(words: Sequence[str], figures: Sequence[str], title: str | None = None) -> Table:
    """The headings of the columns of `words`, and then of those of `figures`."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table
