"""Format percentages and tables as plain text for the terminal."""

from collections.abc import Sequence


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{100 * share:.3g}%"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))
        for row in (header, *rows)
    )
