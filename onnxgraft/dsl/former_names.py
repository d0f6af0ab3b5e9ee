"""Maps the names that an earlier release gave to built-in rules and operators to their current ones."""

import tomllib
from collections.abc import Container
from functools import cache
from typing import Literal

import onnx

from onnxgraft.dsl.syntax import INTERNAL_DOMAIN
from onnxgraft.paths import RULES_DIRECTORY


@cache
def load_former_names() -> dict[str, dict[str, str]]:
    return tomllib.loads((RULES_DIRECTORY / "former-names.toml").read_text("utf-8"))


def get_current_name(table: Literal["operators", "keywords", "rules"], name: str) -> str:
    """Return the current form of `name`, or `name` if `table` does not list it."""
    return load_former_names()[table].get(name, name)


def get_current_rule_name(name: str) -> str:
    """Return the current form of `name`, which is RULE or FLAG/RULE."""
    flag, separator, rule = name.rpartition("/")
    return flag + separator + get_current_name("rules", rule)


def rename_internal_nodes(graph: onnx.GraphProto, operators: Container[str]) -> None:
    """Rename the nodes of `graph` whose internal operator is one of `operators` only under its current name."""
    for node in graph.node:
        current_op = get_current_name("operators", node.op_type)
        is_renamed = node.domain == INTERNAL_DOMAIN and node.op_type not in operators and current_op in operators
        for attribute in node.attribute:
            rename_internal_nodes(attribute.g, operators)
            if is_renamed:
                attribute.name = get_current_name("keywords", attribute.name)
        if is_renamed:
            node.op_type = current_op
