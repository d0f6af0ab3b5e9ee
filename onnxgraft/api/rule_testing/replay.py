"""`onnxgraft.replay`"""

import json
from pathlib import Path

from google.protobuf.message import DecodeError

from onnxgraft.authoring.rule_tests import RuleTest, make_rule_test, select_rules
from onnxgraft.catalogue.document import read_text
from onnxgraft.dsl.former_names import rename_internal_nodes
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.counterexample import load_saved_model
from onnxgraft.fuzzer.isolation import FuzzTask, run_task
from onnxgraft.paths import StrPath
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def replay(file: StrPath, *paths: StrPath) -> RuleTest:
    """Run the counterexample in `file` against the current version of its rule, loaded from `paths` or from the paths
    saved in `file`.
    """
    try:
        data = json.loads(read_text(Path(file)))
        example, name, paths = load_saved_model(data), str(data["rule"]), paths or tuple(map(Path, data["paths"]))
    except ValueError, KeyError, TypeError, AttributeError, DecodeError:
        raise InputError(f"{file}: this is not a counterexample that 'rules test' saved") from None
    tested_rule = select_rules(paths, [name])[0]
    rename_internal_nodes(example.model.graph, tested_rule.operators)
    return make_rule_test(tested_rule, run_task(FuzzTask(tested_rule, 0, 1, example)))
