"""Find the shipped passes and models when vkpass is imported from a checkout.

The repository keeps `passes/` and `models/` at its top level. A build copies them into the
package, so an installed vkpass needs none of this.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_PACKAGE = Path(__file__).parent
_IS_CHECKOUT = not (_PACKAGE / "passes" / "__init__.py").exists()


class _TopLevelFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in ("vkpass.passes", "vkpass.models"):
            return PathFinder.find_spec(name, [str(_PACKAGE.parent)])
        return None


def install_finder() -> None:
    if _IS_CHECKOUT:  # It goes first, because an editable install may point at another checkout.
        sys.meta_path.insert(0, _TopLevelFinder)
