"""Facts about input dimensions that hold because the model could not run otherwise.

A fact replaces a symbol in the inputs' shapes: by an equal symbol or sum of symbols, by one with a lower bound, or by
one that is known to broadcast to another dimension. Where no symbol can be replaced, a derived dimension may still
equal a simpler one. Only the main graph is read, since a subgraph may never run.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import permutations
from typing import NamedTuple

from onnxgraft.model.dims import (
    MAX_SIZE,
    Atom,
    Dim,
    Sym,
    cancel_factors,
    compare_dims,
    create_symbol,
    create_unknown,
    get_bounds,
    get_broadcast_parts,
    get_factors,
    is_never_one,
    iter_atoms,
    list_leaves,
    map_atoms,
    replace_atom,
)
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.ops.shapes.operands import Shape, get_content, has_unknowns, multiply_dims
from onnxgraft.ops.shapes.operators.movement import is_nonempty
from onnxgraft.ops.traits import ARITHMETIC_OPS, CONVOLUTION_OPS, MATMUL_OPS

_BROADCASTS = "broadcasts with"
_MAX_LOWER_BOUND = 4096


class Constraint(NamedTuple):
    left: Dim
    comparison: str
    right: Dim

    def evaluate(self) -> bool | None:
        """Whether it holds, or None if that depends on the inputs."""
        if self.comparison != _BROADCASTS:
            left, right = cancel_factors(self.left, self.right)
            return compare_dims(left, self.comparison, right)
        answers = {
            compare_dims(self.left, "==", self.right),
            compare_dims(self.left, "==", 1),
            compare_dims(self.right, "==", 1),
        }
        return True if True in answers else None if None in answers else False

    def map_dims(self, transform: Callable[[Dim], Dim]) -> Constraint:
        return Constraint(transform(self.left), self.comparison, transform(self.right))


class DimensionFacts:
    """What is proven about the dimensions of `graph`. After each successful `update` it must be typed again."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._aliases: dict[Atom, Dim] = {}  # the simpler form of derived dimensions

    def update(self) -> bool:
        """Derive facts from the typed nodes, and apply them to the inputs. Returns whether there are new ones."""
        unique = dict.fromkeys(constraint for node in self._graph.nodes for constraint in _iter_constraints(node))
        constraints = [constraint for constraint in unique if constraint.evaluate() is None][::-1]
        constraints += list(_derive_wildcard_equalities(constraints))
        if self._replace_symbols(list(constraints)):
            self._aliases = {}
            return True
        aliases = {
            atom: dim for atom, dim in filter(None, map(_derive_alias, constraints)) if atom not in self._aliases
        }
        self._aliases |= aliases
        return bool(aliases)

    def simplify_shapes(self, values: Iterable[Value]) -> None:
        for value in values if self._aliases else ():
            value.shape = value.shape and tuple(map_atoms(dim, self._aliases.get) for dim in value.shape)

    def _replace_symbols(self, worklist: list[Constraint]) -> bool:
        is_changed = False
        while worklist:
            fact = _derive_equality(worklist[-1]) or _derive_lower_bound(worklist[-1]) or _derive_sum(worklist[-1])
            if fact is None:
                worklist.pop()
                continue
            is_changed = True
            replace = partial(replace_atom, old=fact[0], new=fact[1])
            worklist = [constraint.map_dims(replace) for constraint in worklist]
            for value in self._graph.inputs:
                value.shape = value.shape and tuple(map(replace, value.shape))
        return is_changed


def iter_nonzero_dims(node: Node) -> Iterator[Dim]:
    """The dimensions for which `node` rejects 0."""
    result = node.outputs[0].shape if node.outputs else None
    if node.op in CONVOLUTION_OPS and result:
        yield from result[2:]
    elif node.op == "Reshape" and not node.attrs.get("allowzero") and len(node.inputs) == 2:
        source, target = node.inputs[0], (node.inputs[1] and get_content(node.inputs[1])) or ()
        if -1 in target and result and len(target) == len(result):  # beside a 0, -1 could stand for anything
            yield from (dim for entry, dim in zip(target, result, strict=True) if entry != -1)
        if source and source.shape is not None:  # past the last axis, 0 has nothing to copy
            yield from (dim for dim in target[len(source.shape) :] if isinstance(dim, Sym) and get_bounds(dim)[0] >= 0)


def _iter_constraints(node: Node) -> Iterator[Constraint]:
    if (
        node.op not in (*CONVOLUTION_OPS, *MATMUL_OPS, "Reshape", "Concat", "Expand", "Split", *ARITHMETIC_OPS)
        or not node.outputs
    ):
        return
    yield from (Constraint(dim, ">", 0) for dim in iter_nonzero_dims(node))
    shapes = [value.shape if value else None for value in node.inputs]
    result = node.outputs[0].shape
    if node.op in MATMUL_OPS and len(shapes) > 1 and shapes[0] and shapes[1]:
        yield Constraint(shapes[0][-1], "==", shapes[1][-2:][0])
        yield from _iter_broadcast_constraints(shapes[0][:-2], shapes[1][:-2])
    elif node.op in ARITHMETIC_OPS and len(shapes) == 2 and shapes[0] and shapes[1]:
        yield from _iter_broadcast_constraints(shapes[0], shapes[1])
    elif node.op == "Split" and shapes and shapes[0] and result and all(value.shape for value in node.outputs):
        axis = node.attrs.get("axis", 0)
        yield Constraint(shapes[0][axis], "==", sum(value.shape[axis] for value in node.outputs if value.shape))
    elif node.op == "Expand" and len(shapes) > 1 and shapes[0] and node.inputs[1]:
        yield from _iter_broadcast_constraints(shapes[0], get_content(node.inputs[1]) or ())
    elif node.op == "Reshape" and shapes and shapes[0] is not None and result is not None:
        yield Constraint(multiply_dims(shapes[0]) or 0, "==", multiply_dims(result) or 0)
    elif node.op == "Concat" and result:
        for shape in shapes:
            if shape and len(shape) == len(result) and is_nonempty(shape):
                axes = set(range(len(shape))) - {node.attrs.get("axis", 0) % len(shape)}
                yield from (Constraint(shape[axis], "==", result[axis]) for axis in axes)


def _iter_broadcast_constraints(left: Shape, right: Shape) -> Iterator[Constraint]:
    for a, b in zip(reversed(left), reversed(right), strict=False):
        if a != b and a != 1 and b != 1:
            yield Constraint(a, "==" if is_never_one(a) and is_never_one(b) else _BROADCASTS, b)


def _derive_wildcard_equalities(constraints: list[Constraint]) -> Iterator[Constraint]:
    """The equalities x == y for which `constraints` rule out every other value of a Reshape's wildcard `c * x / y`.

    That is how a head count of -1 ties the length in a Reshape's target to the length of its input. The standard
    forbids a 0 beside the wildcard, so this argument covers non-empty targets.
    """
    groups: dict[tuple[Dim, Dim], dict[Atom, int]] = {}
    for left, _, right in constraints:
        for atom in (*iter_atoms(left), *iter_atoms(right)):
            dividend, divisor = atom.args[:2] if atom.kind == "wildcard" else (0, 0)
            if isinstance(dividend, Sym) and isinstance(divisor, Sym) and len(dividend.terms + divisor.terms) == 2:
                above, below = dividend.terms[0][0], divisor.terms[0][0]
                if above % below == 0:
                    groups.setdefault((dividend // above, divisor // below), {})[atom] = above // below

    def is_feasible(factors: dict[Atom, int], multiplier: Dim) -> bool:
        def get_replacement(atom: Atom) -> Dim | None:
            if atom in factors:
                return factors[atom] * multiplier
            return create_symbol(atom.name, max(atom.bounds[0], 1)) if atom.kind == "symbol" else None

        return all(
            constraint.map_dims(partial(map_atoms, get_replacement=get_replacement)).evaluate() is not False
            for constraint in constraints
        )

    for (x, y), coefficients in groups.items():
        # Every wildcard is an integer, so x / y is a multiple of 1 / gcd.
        gcd = math.gcd(*coefficients.values())
        factors = {atom: coefficient // gcd for atom, coefficient in coefficients.items()}
        may_be_fraction = gcd > 1 and not set(get_broadcast_parts(y)).issubset(get_broadcast_parts(x))
        others: list[Dim] = [
            0,
            create_unknown((gcd + 1, MAX_SIZE)),
            *([create_unknown((1, gcd - 1))] if may_be_fraction else []),
        ]
        if x != y and not any(is_feasible(factors, multiplier) for multiplier in others):
            yield Constraint(x, "==", y)
            yield from (Constraint(atom.sym, "==", coefficient) for atom, coefficient in coefficients.items())


def _get_symbol(dim: Dim) -> Atom | None:
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom if atom and atom.kind == "symbol" else None


def _derive_lower_bound(constraint: Constraint) -> tuple[Atom, Dim] | None:
    """A symbol whose least values all violate `constraint`, and its replacement."""
    left, comparison, right = constraint
    for atom in dict.fromkeys([*list_leaves(left), *list_leaves(right)]):
        min_value = atom.bounds[0]
        while atom.kind == "symbol" and min_value < (_MAX_LOWER_BOUND if comparison == ">" else 1):
            if constraint.map_dims(partial(replace_atom, old=atom, new=min_value)).evaluate() is not False:
                break
            min_value += 1
        if min_value > atom.bounds[0]:
            return atom, create_symbol(atom.name, min_value, atom.broadcasts_to)
    return None


def _derive_equality(constraint: Constraint) -> tuple[Atom, Dim] | None:
    """A symbol that `constraint` makes equal to another, or broadcast to a dimension, and its replacement."""
    left, comparison, right = constraint
    if comparison != "==" or not isinstance(difference := left - right, Sym):
        return None
    if len(difference.terms) == 2:
        sign = 1 if difference.terms[0][0] > 0 else -1
        first, second = (sign * (Sym((term,)) if term[1] else term[0]) for term in difference.terms)
        symbols = [atom for dim in cancel_factors(first, -second) if (atom := _get_symbol(dim))]
        if len(symbols) == 2:
            new, old = sorted(symbols, key=lambda atom: (-atom.bounds[0], len(atom.name), atom.name))
            return (old, new.sym) if not _depends_on(new.sym, old) else (new, old.sym)
    for wide, narrow in _iter_factor_pairs(left, right):
        for part in get_broadcast_parts(wide):
            atom = _get_symbol(part)
            if atom and atom.broadcasts_to is None and not _depends_on(narrow, atom):
                return atom, create_symbol(atom.name, atom.bounds[0], narrow)
    return None


def _derive_sum(constraint: Constraint) -> tuple[Atom, Dim] | None:
    """A symbol that `constraint` makes equal to a sum of other symbols, as in total = past + sequence, and that sum."""
    for left, right in permutations((constraint.left, constraint.right)) if constraint.comparison == "==" else ():
        if not isinstance(left, Sym) or not isinstance(right, Sym) or len(left.terms) > 1 or len(right.terms) < 2:
            continue
        cancelled = [cancel_factors(left, Sym((term,)) if term[1] else term[0]) for term in right.terms]
        symbols = {_get_symbol(remainder) for remainder, _ in cancelled}
        total = sum((addend for _, addend in cancelled), start=0)
        if len(symbols) == 1 and (atom := symbols.pop()) and atom.broadcasts_to is None:
            is_linear = all(part.kind == "symbol" for part in iter_atoms(total))
            if is_linear and not _depends_on(total, atom) and get_bounds(total)[0] >= atom.bounds[0]:
                return atom, total
    return None


def _derive_alias(constraint: Constraint) -> tuple[Atom, Dim] | None:
    """A derived dimension that `constraint` makes equal to a simpler one."""
    left, comparison, right = constraint
    for wildcard, dim in permutations((left, right)) if comparison == _BROADCASTS else ():
        atom = wildcard.atom if isinstance(wildcard, Sym) else None
        if atom and atom.kind == "wildcard" and atom.args[0] == atom.args[1] * dim:
            return atom, dim
    if constraint.comparison != "==":
        return None
    for complex_, simple in permutations(cancel_factors(constraint.left, constraint.right)):
        if isinstance(complex_, Sym) and (atom := complex_.atom) and atom.args:
            is_simpler = isinstance(simple, int) or simple.weight < atom.weight
            if is_simpler and not has_unknowns(simple):
                return atom, simple
    return None


def _depends_on(dim: Dim | None, atom: Atom) -> bool:
    return dim is not None and any(leaf is atom or _depends_on(leaf.broadcasts_to, atom) for leaf in list_leaves(dim))


def _iter_factor_pairs(left: Dim, right: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of a broadcast and a dimension that must be equal to it, if `left == right`.

    Broadcasting a non-zero factor further multiplies it by 0, 1 or at least 2. A monomial therefore keeps its value,
    even after a division that rounds down, only if each of its factors does.
    """
    for wide, narrow in (left, right), (right, left):
        if len(get_broadcast_parts(wide)) > 1:
            yield wide, narrow
            continue
        if isinstance(wide, Sym) and (atom := wide.atom) and atom.kind == "floordiv":
            wide, narrow = atom.args[0], atom.args[1] * narrow
        if not isinstance(wide, Sym) or not isinstance(narrow, Sym) or get_bounds(narrow)[0] < 1:
            continue
        if len(wide.terms) > 1 or len(narrow.terms) > 1 or wide.terms[0][0] != narrow.terms[0][0]:
            continue
        unpaired, pairs = get_factors(wide), []
        for factor in get_factors(narrow):
            parts = set(get_broadcast_parts(factor))
            if match := next((other for other in unpaired if parts.issubset(get_broadcast_parts(other))), None):
                unpaired.remove(match)
                pairs.append((match, factor))
        if not unpaired and len(pairs) == len(get_factors(narrow)):
            yield from pairs
