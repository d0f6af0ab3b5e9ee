import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.parser import parse_file, parse_statements
from onnxgraft.dsl.printer import to_text
from onnxgraft.dsl.source import Source

words = st.sampled_from(["x", "scale", "B", "größe", "notes", "inner", "iffy"])
names = st.builds(s.Name, words)
literals = st.builds(
    s.Literal, st.integers(0, 2**64) | st.floats(min_value=0.0).map(abs) | st.text("a #{'é", max_size=4)
)


def make_tuples(items, min_size=0):
    return st.lists(items, min_size=min_size, max_size=3).map(tuple)


def extend_terms(terms):
    args = make_tuples(terms | st.builds(s.Splat, terms))
    lists = st.builds(s.ListOf, args)
    keywords = st.lists(st.builds(s.Keyword, words, terms), max_size=2, unique_by=lambda k: k.name).map(tuple)
    operators = make_tuples(st.sampled_from(["Add", "com.microsoft.Gelu"]), 1)
    maybe = st.none() | terms
    return st.one_of(
        lists,
        st.builds(s.Op, operators, args, keywords, st.none() | names, st.booleans(), st.booleans(), st.none()),
        st.builds(s.Call, st.just("f"), args, st.none()),
        st.builds(s.Const, names),
        st.builds(s.Label, names, terms),
        st.builds(s.Typed, terms, names, st.none() | lists),
        st.builds(s.Typed, terms, st.none(), lists),
        st.builds(s.Alternatives, make_tuples(terms, 2)),
        st.builds(s.Unary, st.sampled_from(["-", "~", "not"]), terms),
        st.builds(s.Binary, st.sampled_from(["+", "-", "*", "/", "//", "%", "and", "or"]), terms, terms),
        st.builds(s.Compare, st.tuples(*[st.sampled_from(["==", "<", "in", "not in"])] * 2), st.tuples(*[terms] * 3)),
        st.builds(s.Choose, terms, terms, terms),
        st.builds(s.Index, terms, terms),
        st.builds(s.Sliced, terms, maybe, maybe, maybe),
        st.builds(s.Rebuild, names, keywords),
        st.builds(s.Comprehension, terms, st.just(("a", "b")), st.tuples(terms, terms), maybe),
    )


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.recursive(names | literals, extend_terms, max_leaves=12))
def test_printed_term_round_trips(term):
    line = s.Bind((s.Name("y"),), term)
    assert parse_statements(Source("printed", to_text(line))) == (line,)


@pytest.mark.parametrize("path", sorted(BUILTIN_DIRECTORY.rglob("*.graft")), ids=lambda path: path.name)
def test_printed_file_round_trips(path):
    items = parse_file(Source(str(path), path.read_text("utf-8")))
    assert parse_file(Source("printed", "\n".join(map(to_text, items)))) == items
