"""`onnxgraft.convert_rules`"""

import os
from pathlib import Path

from onnxgraft.authoring import conversion
from onnxgraft.errors import InputError
from onnxgraft.output_files import check_unused, check_writable, write_text
from onnxgraft.paths import StrPath, is_examples_file, validate_path
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def convert_rules(path: StrPath, output: StrPath) -> list[Path]:
    """Write the pack or rule file `path` in the notation that `output` selects, and return the written files.

    A `.json` file gets JSON trees, a `.graft` file gets rule text, and a directory gets pack.json and rule files.
    """
    contents = conversion.read_contents(validate_path(path))
    output = validate_path(output)
    suffix = output.suffix.lower()
    is_directory = output.is_dir() or not suffix
    if not is_directory and (suffix not in (".json", ".graft") or is_examples_file(output)):
        raise InputError(f"{output}: the output must be a .json file, a .graft file of rules, or a directory")
    if (schema := contents.data.get("$schema")) and os.path.isfile(schema_path := contents.files[0].parent / schema):
        contents.data["$schema"] = Path(
            os.path.relpath(schema_path, output if is_directory else output.parent)
        ).as_posix()
    if is_directory:
        texts = {output / name: text for name, text in conversion.format_text_pack(contents).items()}
        check_unused(output, contents.files)
        try:
            output.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"{output}: cannot create this directory: {error.strerror}") from None
    else:
        format_file = conversion.format_tree_pack if suffix == ".json" else conversion.format_standalone_file
        texts = {output: format_file(contents, output)}
    for file in texts:
        check_writable(file, contents.files)
    for file, text in texts.items():
        write_text(file, text)
    return list(texts)
