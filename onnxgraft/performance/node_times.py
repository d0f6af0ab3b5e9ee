"""Attributes the kernel times that a runtime reports to operators, nodes and the rules that created them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnxgraft.model.graph import Model
from onnxgraft.model.io.encode import get_recorded_rule
from onnxgraft.runtimes.base import KernelTime

_LAYOUT_SUFFIX = "_nchwc"  # ONNX Runtime names a node that it converts to its blocked layout OUTPUT_nchwc


@dataclass(frozen=True)
class NodeTime:
    name: str
    operator: str  # as the runtime executes it, after its own fusions
    milliseconds: float  # in one run
    share: float  # of the time of all nodes
    rule: str | None  # the FLAG/RULE that created the node


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    count: int
    milliseconds: float
    share: float
    rules: list[str]


@dataclass(frozen=True)
class NodeProfile:
    """Both lists start with the slowest."""

    operators: list[OperatorTime]
    nodes: list[NodeTime]


def build_node_profile(model: Model, kernel_times: Sequence[KernelTime]) -> NodeProfile:
    rules = {
        name: rule
        for node in model.iter_nodes()
        if node.proto and (rule := get_recorded_rule(node.proto))
        for name in (node.proto.name, *(output + _LAYOUT_SUFFIX for output in node.proto.output))
    }
    total_seconds = sum(kernel.seconds for kernel in kernel_times) or 1
    nodes = [
        NodeTime(name, operator, 1000 * seconds, seconds / total_seconds, rules.get(name))
        for name, operator, seconds in sorted(kernel_times, key=lambda kernel: -kernel.seconds)
    ]
    groups: defaultdict[str, list[NodeTime]] = defaultdict(list)
    for node in nodes:
        groups[node.operator].append(node)
    operators = [
        OperatorTime(
            operator,
            len(group),
            sum(node.milliseconds for node in group),
            sum(node.share for node in group),
            [rule for rule, _ in Counter(node.rule for node in group).most_common() if rule],
        )
        for operator, group in groups.items()
    ]
    return NodeProfile(sorted(operators, key=lambda entry: -entry.milliseconds), nodes)
