import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxgraft.model.dims import (
    broadcast_dims,
    compare_dims,
    compute_max,
    compute_min,
    create_symbol,
    create_unknown_dim,
    get_bounds,
    get_dim_name,
    list_leaves,
    substitute_symbols,
)

a, b, c = map(create_symbol, "abc")


def test_equal_polynomials_have_one_canonical_form():
    assert (a + b) * (a - b) == a * a - b * b
    assert hash(a * b + 1) == hash(1 + b * a)
    assert type(a + 3 - a) is int
    assert (768 * a * b + 768 * a) // (64 * a * (b + 1)) == 12
    assert ((a - 1) // 2) // 2 + 1 == (a + 3) // 4
    assert (6 * a + 1) % 3 == 1
    assert compute_min(a, b) == compute_min(b, a)


def test_unknowns_equal_only_themselves():
    first, second = create_unknown_dim(), create_unknown_dim()
    assert compare_dims(first, "==", first) is True
    assert compare_dims(first, "==", second) is None
    assert compare_dims(first, ">=", 0) is True
    assert compare_dims(create_unknown_dim(signed=True), ">=", 0) is None
    assert substitute_symbols(first + a, {"a": 1}) is None


def test_dims_have_names_and_a_text_form():
    assert [get_dim_name(dim) for dim in (a, a + 1, 2 * a, 3, create_unknown_dim())] == ["a", None, None, None, None]
    assert create_symbol("a + 1") != a + 1
    assert str(3 - compute_min(512, b) + 2 * b * a) == "2*a*b - min(b, 512) + 3"


@pytest.mark.parametrize(
    ("left", "op", "right", "answer"),
    [
        (a, ">", 0, None),
        (a, "==", -1, False),
        (768 * a * b, "<", 2**62, True),
        (compute_min(a, 512), "<=", a, True),
        (compute_max(a, b), "<", b, False),
        (a // 2, "<=", a, True),
        (a % 3, "<", 3, True),
        (a + b, ">=", a, True),
        (broadcast_dims(a, b), ">=", a, None),  # 1 broadcasts with 0
    ],
)
def test_comparison_is_decided_only_when_proven(left, op, right, answer):
    assert compare_dims(left, op, right) is answer


def test_broadcast_absorbs_its_operands():
    both = broadcast_dims(a, b)
    assert broadcast_dims(both, a) == broadcast_dims(b, both) == both
    assert broadcast_dims(both, c) == broadcast_dims(a, broadcast_dims(c, b))
    assert broadcast_dims(compute_min(a, 512), a) == a
    assert broadcast_dims(compute_min(a, c), a) != a  # a = 1 and c = 0 give 0
    assert (broadcast_dims(a, 1), broadcast_dims(a, 7), broadcast_dims(0, a)) == (a, 7, 0)
    assert substitute_symbols(both, {"a": 1, "b": 0}) == 0


def test_expressions_stay_small():
    wide = deep = a
    for step in range(300):
        wide, deep = compute_min(wide * wide + step, wide + b), compute_max(deep - 2, 0)
        assert len(str(wide)) + len(str(deep)) < 5000


FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
FUNCTIONS += [(compute_min, min), (compute_max, max)]
expressions = st.recursive(
    st.sampled_from("abc") | st.integers(-6, 6), lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner)
)


def evaluate_dim(expression, symbol_values):
    """The expression as a Dim and as a number."""
    if not isinstance(expression, tuple):
        return (
            (create_symbol(expression), symbol_values[expression])
            if isinstance(expression, str)
            else (expression, expression)
        )
    (symbolic, numeric), *operands = expression
    (x, m), (y, n) = (evaluate_dim(operand, symbol_values) for operand in operands)
    return (x, m) if n == 0 and numeric in (operator.floordiv, operator.mod) else (symbolic(x, y), numeric(m, n))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(expressions, st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 9))))
def test_algebra_agrees_with_integers(expression, symbol_values):
    dim, number = evaluate_dim(expression, symbol_values)
    low, high = get_bounds(dim)
    is_too_large = any(leaf.kind == "unknown" for leaf in list_leaves(dim))  # a large expression becomes an unknown
    assert substitute_symbols(dim, symbol_values) in ((number, None) if is_too_large else (number,))
    assert low <= number <= high
