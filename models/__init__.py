"""Small models built as inference engines build them, on mutating custom ops.

Each module's `build` returns `(model, args)`. Importing this package imports no torch.
"""

from pathlib import Path

SUITE = Path(__file__).with_name("suite.toml")
