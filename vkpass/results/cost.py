"""What a graph costs in memory, as data."""

from dataclasses import dataclass

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


@dataclass
class Cost:
    """The bytes of one graph, if its nodes run one by one at the traced sizes."""

    peak_live_bytes: int
    """The most that is in use at once. The graph's constants count, and its inputs do not."""
    bytes_written: int

    def figures(self) -> dict[str, int]:
        return {"peak live bytes": self.peak_live_bytes, "bytes written": self.bytes_written}


def byte_change(old: int, new: int) -> str:
    """Such as "2 KiB -> 1 MiB". Two counts that would look equal are given in full."""
    texts = [_in_units(count) for count in (old, new)]
    hidden = old != new and texts[0] == texts[1]
    return f"{old:,} B -> {new:,} B" if hidden else " -> ".join(texts)


def _in_units(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(count / 1024**power, 1):g} {_UNITS[power]}"
