"""Users' text and numbers, fitted into lines and columns."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from shardstream_cli.common import safe

INDENT = "  "


def one_line(text: object) -> str:
    """`safe`, and with line breaks spelled out too, so that a value cannot pass for a line of the report."""
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")


def clip(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(1, width - 3)).rstrip() + "..."


def pad(text: str, width: int, align: str = "<") -> str:
    room = " " * (width - cell_len(text))
    return room + text if align == ">" else text + room


def table(rows: Sequence[Sequence[str]], aligns: str) -> Iterator[str]:
    """`aligns` has a `<` or `>` for each column."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield (INDENT + "  ".join(map(pad, row, widths, aligns))).rstrip()


def number_text(number: object) -> str:
    """Whole numbers in full, and others to four figures."""
    if isinstance(number, float):
        return f"{number:,.0f}" if 1e4 <= abs(number) < 1e9 else f"{number:.4g}"
    return one_line(number)


def ranges_text(numbers: Sequence[int], most: int = 12) -> str:
    """Sorted numbers, as in `0-3, 7, 9-12`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(low) if low == high else f"{low}-{high}" for low, high in runs[:most]]
    return ", ".join(shown + ["..."] * (len(runs) > most))
