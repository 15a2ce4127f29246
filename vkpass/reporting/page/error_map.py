"""`Counterexample.error_map` as a few SVG paths, one for each shade."""

import math
from dataclasses import dataclass
from itertools import groupby

SHADES = 6
MAX_ROWS, MAX_COLUMNS = 32, 64
WIDTH, HEIGHT, LARGEST_CELL = 384, 192, 28


@dataclass
class Picture:
    """The paths count in cells; `width` and `height` are pixels."""

    rows: int
    columns: int
    width: int
    height: int
    paths: dict[int, str]
    wrong: int


def picture(error_map: list[list[float]] | None) -> Picture | None:
    cells = [[_shade(error) for error in row[:MAX_COLUMNS]] for row in (error_map or [])[:MAX_ROWS]]
    if not any(cells):
        return None
    paths: dict[int, str] = {}
    for y, row in enumerate(cells):
        x = 0
        for shade, run in groupby(row):
            length = len(list(run))
            if shade:
                paths[shade] = f"{paths.get(shade, '')}M{x} {y}h{length}v1h-{length}z"
            x += length
    rows, columns = len(cells), max(map(len, cells))
    return Picture(
        rows,
        columns,
        width=columns * min(WIDTH // columns, LARGEST_CELL),
        height=rows * min(HEIGHT // rows, LARGEST_CELL),
        paths=paths,
        wrong=sum(shade > 0 for row in cells for shade in row),
    )


def _shade(error: float) -> int:
    """0 only for no error at all, so that the smallest one still shows. NaN is the worst."""
    return math.ceil(max(error, 0) * SHADES) if error < 1 else SHADES
