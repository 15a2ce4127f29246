"""One flat graph for a module that calls other graphs, as the result of a splitting pass does."""

import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from vkpass.compat.module_code import added_code
from vkpass.compat.tracing import lazy_module
from vkpass.ops.effects import is_operator
from vkpass.values.snapshot import OWN_CODE, attribute, attribute_paths, placeholders, subgraphs


def inlined(module: GraphModule) -> GraphModule:
    """The snapshot `module`, with each call of a `GraphModule` replaced by that module's nodes.

    A call stays if the nodes would not do exactly what it does, as when it lacks an argument.
    """
    if OWN_CODE in module.meta or not _calls_a_graph(module):
        return module
    flat = _Flattening(module)
    inputs = {node: flat.graph.node_copy(node) for node in placeholders(module)}
    output = module.graph.output_node()
    flat.graph.create_node("output", "output", (flat.copy(module, inputs),), name=output.name)
    flat.graph.output_node().meta = dict(output.meta)
    result = lazy_module(flat.attributes, flat.graph)
    result.meta.update(module.meta)
    return result


def _calls_a_graph(module: GraphModule) -> bool:
    called = {node.target for node in module.graph.find_nodes(op="call_module")}
    return any(path in called or _calls_a_graph(inner) for path, inner in subgraphs(module))


class _Flattening:
    def __init__(self, root: GraphModule) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        own = {path: attribute(root, path) for path in attribute_paths(root.graph)}
        self._root = root
        self._paths = {id(value): path for path, value in own.items()}

    def copy(self, module: GraphModule, values: dict[Node, Any]) -> Any:
        """Append the nodes of `module`, given the `values` of its inputs. Returns its result."""
        for node in module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if _takes_member(node, values):
                values[node] = args[0][args[1]]
            elif (call := _graph_call(module, node, args, kwargs)) is not None:
                values[node] = self.copy(*call)
            else:
                target = self._path(module, node) if node.op in _NAMING else node.target
                values[node] = self.graph.create_node(node.op, target, args, kwargs, node.name)
                values[node].meta = dict(node.meta)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _path(self, module: GraphModule, node: Node) -> str:
        """An attribute keeps its path if that is free, because constants are matched by path."""
        value, path = attribute(module, node.target), str(node.target)
        if module is not self._root:
            while id(value) not in self._paths and self._is_taken(path):
                path = f"_{path}"
            path = self._paths.setdefault(id(value), path)
        if path not in self.attributes:
            self.attributes[path] = inlined(value) if isinstance(value, GraphModule) else value
        return path

    def _is_taken(self, path: str) -> bool:
        known = self._paths.values()
        return any(f"{a}.".startswith(f"{b}.") for p in known for a, b in ((p, path), (path, p)))


_NAMING = ("get_attr", "call_module")


def _takes_member(node: Node, values: dict[Node, Any]) -> bool:
    """True for `results[0]`, where inlining has made `results` a literal sequence or dict."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    whole, key = values[node.args[0]], node.args[1]
    if isinstance(whole, dict):
        return isinstance(key, str | int) and key in whole
    return isinstance(whole, tuple | list) and type(key) is int and -len(whole) <= key < len(whole)


def _graph_call(
    module: GraphModule, node: Node, args: Any, kwargs: Any
) -> tuple[GraphModule, dict[Node, Any]] | None:
    """If `node` can be inlined, the graph that it calls and the value of each of its inputs."""
    callee = attribute(module, node.target) if node.op == "call_module" else None
    if not isinstance(callee, GraphModule) or OWN_CODE in callee.meta or added_code(callee):
        return None
    inputs = {str(each.target): each for each in placeholders(callee)}
    given = dict(zip(inputs, args, strict=False))
    defaults = {name: each.args[0] for name, each in inputs.items() if each.args}
    bound = {**defaults, **given, **kwargs}
    simple = len(inputs) == len(placeholders(callee)) and all(map(str.isidentifier, inputs))
    fits = len(given) == len(args) and not given.keys() & kwargs and bound.keys() == inputs.keys()
    if not (simple and fits):
        return None
    values = {inputs[name]: value for name, value in bound.items()}
    result = map_arg(callee.graph.output_node().args[0], lambda each: values.get(each, each))
    if all(_stays_as_it_is(value, name) for name, value in [*values.items(), (node, result)]):
        return callee, values
    return None


def _stays_as_it_is(value: Any, name: Node) -> bool:
    """False for a list or dict that a user of `name` may edit, as each would get its own copy."""
    if not _holds_list(value):
        return True
    members = value.values() if isinstance(value, dict) else value
    if any(map(_holds_list, members)):
        return False
    return all(
        user.op == "output" or user.target is operator.getitem or is_operator(user.target)
        for user in name.users
    )


def _holds_list(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_list, value))
    return isinstance(value, list | dict)
