"""The protocol between the driver and the graph-wide passes."""

from collections.abc import Mapping
from typing import ClassVar

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.model.graph import Node


class Pass:
    """A pass overrides the hooks that it needs. Each hook returns the number of changes that it made.

    `flag` and `parameters` are those of the capability that enables the pass. A pass with `is_always_scheduled` is
    also instantiated when no capability does, with an empty `flag`.
    """

    is_always_scheduled: ClassVar[bool] = False

    def __init__(self, editor: Editor, flag: str, parameters: Mapping[str, Setting]) -> None:
        self.editor, self.context = editor, editor.context
        self.flag, self.parameters = flag, parameters

    def can_change(self, node: Node) -> bool:
        """Whether the node filter lets this pass change `node`. The driver checks it before `visit`."""
        return not self.editor.node_filter or self.editor.node_filter.can_change(node, self.flag)

    def prepare(self) -> int:
        """Run once on the model as it was read, before canonicalisation."""
        return 0

    def visit(self, node: Node) -> int:
        """Rewrite `node`. This hook shares the worklist with the rules, so both reach one fixpoint."""
        return 0

    def is_nonlocal(self, node: Node) -> bool:
        """Whether `visit` may later change `node` although none of its producers has changed."""
        return False

    def run_at_fixpoint(self) -> int:
        """Run when no rule and no `visit` changes the graph. After a change, the phase continues."""
        return 0

    def finish(self) -> int:
        """Run once, after the last phase."""
        return 0
