"""Mutate sizes that depend on each other, and make tensors empty."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations

from vkpass.fuzzing.mutations.operands import in_turn
from vkpass.numeric.inputs.resizing import TooLarge
from vkpass.programs.editing import Site, resized, scaled_sizes, sizes_in
from vkpass.programs.program import Program
from vkpass.programs.slots import Slot

_MOST_SIZES = 8


def linked_sizes(program: Program) -> Iterator[Program]:
    """Change two sizes together, since an op may reject a change of either one alone."""
    sizes = sizes_in(program)[:_MOST_SIZES]
    units = [1] if any(1 in tensor.shape for tensor in program.tensors) else []
    pairs = [(a, b) for a, b in permutations([*sizes, *units], 2) if a < b]
    pairs.sort(key=lambda pair: -pair[1])

    def together(small: int, large: int) -> Iterator[Program]:
        for new in _links(small, large, sizes):
            change = " and ".join(f"size {old} is {size}" for old, size in new.items())
            with suppress(TooLarge):
                yield resized(program, new, change, only_shapes=True)
                if small > 1:  # an argument of 1 is seldom a size
                    yield resized(program, new, change)

    return in_turn(together(*pair) for pair in pairs)


def _links(small: int, large: int, sizes: list[int]) -> Iterator[dict[int, int]]:
    """Guess how two sizes are related, and yield other sizes that keep the relation."""
    block, rest = divmod(large, small)
    if not rest:  # `small` counts the blocks of `large`, and the last block may be partial
        yield {large: large + block // 2, small: small + 1}
        yield {large: large + block, small: small + 1}
        yield {large: large + 1, small: small + 1}
        yield {large: large - block // 2}
        if block in sizes and block != small and small % 2 == 0:
            yield {block: block * 2, small: small // 2}
    gap = large - small
    if small > 1 and (gap == 1 or gap in sizes or gap / 2 in sizes):  # offsets, or a split
        yield {small: small * 2, large: large + small}
        yield {small: small + 1, large: large + 1}


def empty_tensors(program: Program) -> Iterator[Program]:
    """Make one size 0 everywhere. The first sizes are tried first, as a batch may be empty."""
    for old in sizes_in(program)[:_MOST_SIZES]:
        yield resized(program, {old: 0}, f"size {old} is 0", only_shapes=True)
        yield resized(program, scaled_sizes(program, old, 0), f"each multiple of size {old} is 0")


def empty_member(site: Site, slot: Slot) -> Iterator[Program]:
    """Add an empty tensor to a list. `cat` takes one of shape [0] beside any other shape."""
    members = [operand for operand in site.operands if operand.slot is slot]
    if slot.type != "List[Tensor]" or not members:
        return
    full = list(members[0].tensor.shape)
    for shape in ([0], *([*full[:dim], 0, *full[dim + 1 :]] for dim in range(len(full)))):
        editor = site.editor()
        editor.set(slot, [editor.add_input_like(members[0].ref, shape), *slot.value])
        yield editor.done(f"{slot.name} of {site} starts with a tensor of shape {shape}")
