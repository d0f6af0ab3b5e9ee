"""Parses the values of `--include-node` and `--exclude-node`."""

import re

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.engine import NodeGlob
from onnxgraft.errors import InputError
from onnxgraft.pipeline.options import Options

_FLAG_PREFIX = re.compile(r"(?:([\w-]+)=)?(.*)", re.DOTALL)


def parse_node_globs(options: Options, catalogue: Catalogue) -> tuple[NodeGlob, ...]:
    """Return the globs of `options`, each of the form GLOB or FLAG=GLOB. Raise `InputError` for an unknown flag."""
    globs = []
    for is_excluding, texts in (False, options.include_nodes), (True, options.exclude_nodes):
        for text in dict.fromkeys(texts):
            flag, pattern = _FLAG_PREFIX.findall(text)[0]
            globs.append(glob := NodeGlob(pattern, flag, is_excluding))
            try:
                if flag:
                    catalogue.get_capability(flag)
            except InputError as error:
                raise InputError(f"{glob}: {error}") from None
            if not pattern:
                raise InputError(f"{glob}: the glob is empty")
    return tuple(globs)
