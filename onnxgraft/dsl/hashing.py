"""Hashes rule text by its syntax tree, so that a saved file can tell whether the text has changed."""

import hashlib
from collections.abc import Iterable

from onnxgraft.dsl import syntax as s

_HASH_LENGTH = 16  # hexadecimal digits


def hash_declarations(declarations: Iterable[s.Rule | s.Definition]) -> str:
    """Hash `declarations` and the definitions that they use, without layout and comments."""
    terms = (term for declaration in declarations for term in s.walk_tree(declaration, into_definitions=True))
    text = "\n".join(repr(term) for term in terms if isinstance(term, s.Rule | s.Definition))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_HASH_LENGTH]
