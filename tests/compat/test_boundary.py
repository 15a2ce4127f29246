"""Private names of torch and Triton, and patches of their objects, stay in compat and kernels."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VLLM = ROOT / "vkpass" / "integrations" / "vllm"  # vLLM's own private names and patches
EXEMPT = (ROOT / "vkpass" / "compat", ROOT / "vkpass" / "kernels", VLLM)
LIBRARIES = ("torch", "triton", "functorch")
COMPAT_ONLY = ("require", "optional", "around")
ACCESSORS = ("getattr", "hasattr", "setattr")
PYTHONS = {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def root_name(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def own_names(tree):
    """The attributes that the classes of a file define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                yield getattr(member, "name", None) or root_name(getattr(member, "target", None))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if getattr(node.value, "id", None) in ("self", "cls") else None


def is_operator(node):
    """Names such as `aten._to_copy` are part of the operator set, which graphs show to users."""
    return ast.unparse(node).startswith(("aten.", "prims.", "torch.ops."))


def imports(tree):
    """The local name and the dotted path of each import."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            yield alias.asname or alias.name.partition(".")[0], path


def violations(source, ours=()):
    """`ours` holds the attributes that vkpass defines. Any other counts as a library's."""
    tree = ast.parse(source)
    ours, foreign = {*ours, *own_names(tree), *PYTHONS}, set()
    for name, path in imports(tree):
        if path[0] in LIBRARIES:
            foreign.add(name)
        is_helper = path[:2] == ["vkpass", "compat"] and path[-1] in COMPAT_ONLY
        if is_helper or (path[0] in LIBRARIES and any(map(is_private, path))):
            yield f"import {'.'.join(path)}"
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_operator(node):
            is_ours = node.attr in ours and root_name(node) not in foreign
            is_helper = node.attr in COMPAT_ONLY and root_name(node) == "compat"
            if is_helper or (is_private(node.attr) and not is_ours):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and len(node.args) > 1:
            function, (owner, name) = ast.unparse(node.func).split(".")[-1], node.args[:2]
            name = name.value if isinstance(name, ast.Constant) else None
            is_ours = name is not None and name in ours and root_name(owner) not in foreign
            reads_private = function in ACCESSORS and name and is_private(name)
            if (function == "patched" or reads_private) and not is_ours:
                yield ast.unparse(node)


def test_only_compat_and_kernels_use_private_names_or_patch():
    paths = [p for top in ("vkpass", "passes", "models") for p in (ROOT / top).rglob("*.py")]
    sources = {p: p.read_text() for p in paths if not any(map(p.is_relative_to, EXEMPT))}
    assert len(sources) > 100
    ours = {name for source in sources.values() for name in own_names(ast.parse(source))}
    found = [
        f"{path.relative_to(ROOT)}: {violation}"
        for path, source in sources.items()
        for violation in violations(source, ours)
    ]
    assert not found, "\n".join(["move these to vkpass/compat:", *found])


@pytest.mark.parametrize(
    ("forbidden", "allowed"),
    [
        ("from vkpass.compat import require", "from vkpass.compat.core import pytree"),
        ("from vkpass.compat import around as wrap", "from vkpass.compat import patched"),
        ("compat.require('torch._C')", "guard.around(tensor)"),
        ("import torch._dynamo", "import torch.fx"),
        ("from torch.fx.graph import _PyTreeInfo", "from torch.fx.graph import CodeGen"),
        ("import torch\ntorch._check(x)", "import torch\ntorch.ops.aten._to_copy(x)"),
        ("op._schema", "row._replace(size=1)"),
        ("getattr(op, '_qualname', op)", "getattr(op, '__name__', op)"),
        ("patched(manager, 'passes', [])", "self.passes = []\npatched(self, 'passes', [])"),
        ("import torch\nself.rand = 0\npatched(torch, 'rand', f)", "self.rand = 0"),
    ],
)
def test_each_kind_of_violation_is_found(forbidden, allowed):
    assert list(violations(forbidden))
    assert not list(violations(allowed))
