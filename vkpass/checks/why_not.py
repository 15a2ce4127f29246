"""Why a pattern pass did not fire."""

from vkpass.capture.edit import Edit


def why_not(edit: Edit) -> list[str]:
    return []
