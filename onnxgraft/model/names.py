"""Assigns, for one main graph or function, a name to each value and a graph to each constant."""

from collections.abc import Callable, Iterable, Set

from onnx import TensorProto

from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.model.tensor import Tensor

MAX_COPIED_ELEMENTS = 64  # an integer constant up to this size is copied into each subgraph


class NamePool:
    """Allocates unique names."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.used_names = set(taken)
        self._counts: dict[str, int] = {}

    def try_reserve(self, preferred_name: str) -> bool:
        is_free = bool(preferred_name) and preferred_name not in self.used_names
        self.used_names.add(preferred_name)
        return is_free

    def make_unique(self, stem: str) -> str:
        name = stem
        while not self.try_reserve(name):
            self._counts[stem] = count = self._counts.get(stem, 0) + 1
            name = f"{stem}_{count}"
        return name


class NameAssignment:
    """Names graph inputs and outputs, then values whose name is unused, then the rest. Sorts each graph's nodes."""

    def __init__(self, root: Graph, reserved: Set[str], can_omit: Callable[[Node, int], bool]) -> None:
        self.values: dict[Value | None, str] = {None: ""}
        self.outputs: dict[Graph, list[str]] = {}
        self.constants: dict[Graph, dict[Value, str]] = {}  # in the order of first use
        self.pool = NamePool(reserved)
        self._paths: dict[Graph, tuple[Graph, ...]] = {}  # from the root to each graph
        self._assign_interface_names((root,), set())
        self._assign_constant_scopes()
        self._assign_remaining_names(can_omit)

    def _assign_interface_names(self, path: tuple[Graph, ...], outer_names: set[str], can_shadow: bool = False) -> None:
        """Name the inputs and outputs of the last graph in `path`. Sibling subgraphs may reuse names."""
        graph = path[-1]
        self._paths[graph] = path
        self.constants[graph] = {}
        local_names: set[str] = set()
        shadowed_names = outer_names
        if can_shadow:  # a contrib operator may look up its subgraph's inputs and outputs by name
            consumed_values = (value for node in graph.nodes for value in node.list_consumed_values())
            shadowed_names = {self.values.get(value, "") for value in (*consumed_values, *graph.outputs)}

        def reserve_name(preferred_name: str) -> str:
            name = (
                self.pool.make_unique(preferred_name or "value")
                if not preferred_name or preferred_name in local_names or preferred_name in shadowed_names
                else preferred_name
            )
            local_names.add(name)
            self.pool.used_names.add(name)
            return name

        for value in dict.fromkeys((*graph.inputs, *graph.defaults)):
            self.values[value] = reserve_name(value.name)
        self.outputs[graph] = []
        output_names: dict[tuple[Value, str], str] = {}
        for value, info in zip(graph.outputs, graph.output_infos, strict=True):
            if (value, info.name) not in output_names:
                is_passthrough = info.name in local_names and self.values.get(value) == info.name
                name = output_names[value, info.name] = info.name if is_passthrough else reserve_name(info.name)
                is_local = value.producer.graph is graph if value.producer else value.const and len(path) == 1
                if is_local and (value not in self.values or value.name == name):
                    self.values[value] = name
                    if value.const:  # runtimes have no Identity for some types
                        self.constants[graph][value] = name
            self.outputs[graph].append(output_names[value, info.name])
        for node in graph.sort():
            for subgraph in node.list_subgraphs() if node.attrs else ():
                self._assign_interface_names((*path, subgraph), outer_names | local_names, can_shadow="." in node.op)

    def _assign_constant_scopes(self) -> None:
        scopes: dict[tuple[Value, Graph | None], tuple[Graph, ...]] = {}
        for graph, path in self._paths.items():
            constant_inputs = [
                value for node in graph.nodes for value in node.inputs if value is not None and value.const
            ]
            for value in dict.fromkeys((*constant_inputs, *graph.outputs)):
                if value.const is not None and value not in self.values:
                    key = value, graph if _can_be_shape(value.const) else None
                    scope = scopes.setdefault(key, path)
                    if scope is not path:
                        scopes[key] = tuple(
                            ancestor for ancestor, other in zip(scope, path, strict=False) if ancestor is other
                        )
        for (value, _), scope in scopes.items():
            self.constants[scope[-1]][value] = ""

    def _assign_remaining_names(self, can_omit: Callable[[Node, int], bool]) -> None:
        values, try_reserve = self.values, self.pool.try_reserve
        unnamed: list[tuple[dict[Value, str] | dict[Value | None, str], Value, str]] = []
        for graph, constants in self.constants.items():
            for value in (value for value in constants if value not in values):
                constants[value] = value.name
                if not try_reserve(value.name):
                    unnamed.append((constants, value, value.name or "constant"))
            for node in graph.nodes:
                for value in node.outputs:
                    if value in values:
                        continue
                    is_unused = not (value.name or value.used)
                    if try_reserve(value.name) or (is_unused and can_omit(node, value.index)):
                        values[value] = value.name
                    else:
                        unnamed.append((values, value, value.name or node.op.rpartition(".")[2].lower()))
        for names, value, stem in unnamed:
            names[value] = self.pool.make_unique(stem)


def _can_be_shape(tensor: Tensor) -> bool:
    """Shape inference in a subgraph cannot read outer initializers, so such a `tensor` is copied into it."""
    return tensor.dtype in (TensorProto.INT64, TensorProto.INT32) and tensor.size <= MAX_COPIED_ELEMENTS
