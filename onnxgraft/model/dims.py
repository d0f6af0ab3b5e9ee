"""Symbolic dimensions: canonical integer polynomials, for which `==` means provably equal.

A dimension is at least 0, and a product of dimensions is at most `MAX_SIZE`. `//` and `%` round down, as Python's do.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

MAX_SIZE = 2**56
_MAX_WEIGHT = 128  # a larger expression becomes an unknown, which bounds both time and recursion depth

Bounds = tuple[int, int]


class Atom:
    """A factor of a monomial. Atoms are interned, so identity is equality.

    `kind` is "symbol" (which has a `name`), "unknown", or a function of `args`:

    - "floordiv", "min" and "max" take two;
    - "broadcast" takes two or more that are equal or 1, and is the one that is not 1;
    - "first_nonzero" takes two, as Reshape replaces a 0 in its target by the input's dimension;
    - "wildcard" is the -1 of a Reshape beside dimensions that may be 0; see `divide_wildcard`;
    - "rescale" takes a dimension, a numerator and a denominator, and multiplies in float32 as Resize does.

    A symbol with `broadcasts_to` is either 1 or equal to that dimension.
    """

    __slots__ = ("__weakref__", "args", "bounds", "broadcasts_to", "key", "kind", "name", "weight")

    def __init__(self, kind: str, key: Any, limits: Bounds, name: str = "", args: tuple[Dim, ...] = ()) -> None:
        self.kind, self.name, self.args, self.bounds = kind, name, args, limits
        self.broadcasts_to: Dim | None = None
        self.key = (kind, key)  # orders atoms in the same way in every run
        self.weight: int = 1 + sum(arg.weight for arg in args if isinstance(arg, Sym))

    @property
    def sym(self) -> Sym:
        return Sym(((1, (self,)),))

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.name or f"{self.kind}({', '.join(map(str, self.args))})"


Monomial = tuple[Atom, ...]  # sorted; a power repeats its atom
Terms = tuple[tuple[int, Monomial], ...]


class Sym:
    """A polynomial that is not a constant. `terms` holds (coefficient, atoms), highest degree first."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom, if it is exactly one."""
        coefficient, atoms = self.terms[0]
        return atoms[0] if len(self.terms) == 1 and coefficient == 1 and len(atoms) == 1 else None

    @property
    def weight(self) -> int:
        return sum(atom.weight for _, atoms in self.terms for atom in atoms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Sym and self.terms == other.terms

    def __deepcopy__(self, memo: object) -> Sym:
        return self

    def __add__(self, other: Dim) -> Dim:
        return _add_dims(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply_dims(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide_dims(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide_dims(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __repr__(self) -> str:
        text = ""
        for coefficient, atoms in self.terms:
            factors = atoms if atoms and abs(coefficient) == 1 else (abs(coefficient), *atoms)
            text += (" - " if coefficient < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if self.terms[0][0] > 0 else "-" + text[3:]


type Dim = int | Sym

_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()
_serials = itertools.count()


def create_symbol(name: str, min_value: int = 0, broadcasts_to: Dim | None = None) -> Sym:
    """The input dimension `name`. With another `min_value` or `broadcasts_to` it is another symbol."""
    atom = Atom("symbol", name, (min_value, MAX_SIZE), name)
    atom.broadcasts_to = broadcasts_to
    return _atoms.setdefault((name, min_value, broadcasts_to), atom).sym


def create_unknown_dim(signed: bool = False) -> Sym:
    """A dimension, or with `signed` any int64, that is equal to nothing else."""
    return create_unknown((-(2**63), 2**63 - 1) if signed else (0, MAX_SIZE))


def create_unknown(limits: Bounds) -> Sym:
    """An integer within `limits` that is equal to nothing else."""
    serial = next(_serials)
    return Atom("unknown", serial, limits, f"?{serial}").sym


def get_dim_name(dim: Dim) -> str | None:
    """The name, if `dim` is exactly one symbol that is not just labelled by its axis, as "x[0]" is."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.name if atom and atom.kind == "symbol" and not atom.name.endswith("]") else None


def iter_atoms(dim: Dim) -> Iterator[Atom]:
    """The atoms of `dim` and of their arguments, with repeats."""
    for _, atoms in _get_terms(dim):
        for atom in atoms:
            yield atom
            for arg in atom.args:
                yield from iter_atoms(arg)


def list_leaves(dim: Dim) -> list[Atom]:
    """The symbols and unknowns that `dim` depends on, with repeats."""
    return [atom for atom in iter_atoms(dim) if not atom.args]


def compute_min(a: Dim, b: Dim) -> Dim:
    low, high = get_bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    (a_low, a_high), (b_low, b_high) = get_bounds(a), get_bounds(b)
    return _derive_atom("min", sorted((a, b), key=_get_sort_key), (min(a_low, b_low), min(a_high, b_high)))


def compute_max(a: Dim, b: Dim) -> Dim:
    low, high = get_bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    (a_low, a_high), (b_low, b_high) = get_bounds(a), get_bounds(b)
    return _derive_atom("max", sorted((a, b), key=_get_sort_key), (max(a_low, b_low), max(a_high, b_high)))


def broadcast_dims(a: Dim, b: Dim) -> Dim:
    """The broadcast of `a` and `b`, assuming that they are compatible."""
    if a == b or b == 1:
        return a
    if isinstance(a, int):
        return b if a == 1 else a
    return b if isinstance(b, int) else _broadcast_symbolic(a, b)


@lru_cache(maxsize=4096)
def _broadcast_symbolic(a: Sym, b: Sym) -> Dim:
    if is_never_one(a) or is_never_one(b):
        return min(filter(is_never_one, (a, b)), key=_get_sort_key)
    parts = sorted({*get_broadcast_parts(a), *get_broadcast_parts(b)}, key=_get_sort_key)
    for part in list(parts):
        others = set(parts) - {part}
        if any(others.issuperset(get_broadcast_parts(dim)) for dim in _list_covering_dims(part)):
            parts.remove(part)
    lows, highs = zip(*map(get_bounds, parts), strict=True)
    return parts[0] if len(parts) == 1 else _derive_atom("broadcast", parts, (max(min(lows), 0), max(highs)))


def is_never_one(dim: Dim) -> bool:
    """Whether `dim` is provably not 1, by its bounds or because it is a multiple of a larger number."""
    return get_bounds(dim)[0] > 1 or math.gcd(*(coefficient for coefficient, _ in _get_terms(dim))) != 1


def cancel_factors(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`a` and `b` divided by their positive common factors, if both are monomials."""
    if len(_get_terms(a)) > 1 or len(_get_terms(b)) > 1 or 0 in (a, b):
        return a, b
    (a_coefficient, a_atoms), (b_coefficient, b_atoms) = _get_terms(a)[0], _get_terms(b)[0]
    shared = (atom.sym for atom in (Counter(a_atoms) & Counter(b_atoms)).elements() if atom.bounds[0] > 0)
    divisor = math.prod(shared, start=math.gcd(a_coefficient, b_coefficient))
    return a // divisor, b // divisor


def _list_covering_dims(dim: Dim) -> list[Dim]:
    """The dimensions that `dim` leaves unchanged wherever it broadcasts with them, as min(n, 5) does n."""
    atom = dim.atom if isinstance(dim, Sym) else None
    if atom and atom.kind == "min":
        return [other for other, cap in itertools.permutations(atom.args) if get_bounds(cap)[0] >= 1]
    return [] if atom is None or atom.broadcasts_to is None else [atom.broadcasts_to]


def get_broadcast_parts(dim: Dim) -> tuple[Dim, ...]:
    """The dimensions that `dim` is the broadcast of: just itself, if it is no broadcast."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.args if atom and atom.kind == "broadcast" else (dim,)


def get_factors(dim: Dim) -> list[Dim]:
    """The atoms of `dim` if it is a monomial, or else `dim` itself. It is 0 exactly where one of them is."""
    return [atom.sym for atom in dim.terms[0][1]] if isinstance(dim, Sym) and len(dim.terms) == 1 else [dim]


def is_zero_implied(premise: Dim, conclusion: Dim) -> bool:
    """Whether `conclusion` is provably 0 wherever `premise` is."""
    if conclusion in (0, premise):
        return True
    factors = (part for factor in get_factors(premise) for part in get_broadcast_parts(factor))
    return all(
        get_bounds(factor)[0] > 0
        or (isinstance(factor, Sym) and factor.atom is not None and replace_atom(conclusion, factor.atom, 0) == 0)
        for factor in factors
    )


def select_nonzero(dim: Dim, fallback: Dim) -> Dim:
    """`dim`, or `fallback` where `dim` is 0."""
    if dim == 0:
        return fallback
    if is_zero_implied(dim, fallback):
        return dim
    low, high = get_bounds(fallback)
    return _derive_atom("first_nonzero", (dim, fallback), (min(max(low, 0), 1), max(high, get_bounds(dim)[1])))


def divide_wildcard(dividend: Dim, divisor: Dim, others: Dim) -> Dim:
    """The -1 of a Reshape with `allowzero`: `dividend / divisor`, unless the product of its `others` is 0."""
    if get_bounds(others)[0] > 0 and divisor != 0:
        return dividend // divisor
    return _derive_atom("wildcard", (dividend, divisor, others), (0, MAX_SIZE))


def scale_dim(dim: Dim, numerator: int, denominator: int) -> Dim:
    """floor(dim * numerator / denominator) in float32, which is inexact from 2^24 on."""
    if isinstance(dim, int):
        return int(np.float32(dim) * np.float32(numerator / denominator))
    atom = dim.atom
    if numerator == denominator and atom and atom.kind == "rescale":  # it is a float32 already
        return dim
    low = min(max(get_bounds(dim)[0], 0) * numerator // denominator, 2**16)
    return _derive_atom("rescale", (dim, numerator, denominator), (low, MAX_SIZE))


def get_bounds(dim: Dim) -> Bounds:
    """The least and the greatest value that `dim` might have."""
    return _compute_bounds(dim, 4) if isinstance(dim, Sym) else (dim, dim)


@lru_cache(maxsize=4096)
def compare_dims(a: Dim, op: str, b: Dim) -> bool | None:
    """Whether `a op b` holds for all inputs (True), for none (False), or neither can be shown (None)."""
    holds = COMPARISONS[op]
    low, high = get_bounds(a - b)
    answers = {holds(low, 0), holds(high, 0), holds(min(max(low, 0), high), 0)}
    return answers.pop() if len(answers) == 1 else None


COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _divide_floor(dividend: Dim, divisor: Dim) -> Dim:
    return create_unknown_dim(signed=True) if divisor == 0 else dividend // divisor


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floordiv": _divide_floor,
    "min": compute_min,
    "max": compute_max,
    "broadcast": lambda *dims: reduce(broadcast_dims, dims),
    "first_nonzero": select_nonzero,
    "rescale": scale_dim,
    "wildcard": divide_wildcard,
}


def map_atoms(dim: Dim, get_replacement: Callable[[Atom], Dim | None]) -> Dim:
    """`dim` with each atom mapped by `get_replacement`. Where that returns None, the atom's arguments are mapped."""
    mapped: dict[Atom, Dim] = {}  # nested dimensions repeat their atoms

    def map_atom(atom: Atom) -> Dim:
        if atom not in mapped:
            if (result := get_replacement(atom)) is None:
                args = tuple(map(map_dim, atom.args))
                result = atom.sym if args == atom.args else _FUNCTIONS[atom.kind](*args)
            mapped[atom] = result
        return mapped[atom]

    def map_dim(dim: Dim) -> Dim:
        return sum(math.prod(map(map_atom, atoms), start=coefficient) for coefficient, atoms in _get_terms(dim))

    return map_dim(dim)


@lru_cache(maxsize=4096)
def replace_atom(dim: Dim, old: Atom, new: Dim) -> Dim:
    """`dim` with `new` for `old`."""

    def get_replacement(atom: Atom) -> Dim | None:
        if atom is old or atom.broadcasts_to is None:
            return new if atom is old else None
        return create_symbol(atom.name, atom.bounds[0], replace_atom(atom.broadcasts_to, old, new))

    return map_atoms(dim, get_replacement)


def substitute_symbols(dim: Dim, symbol_values: Mapping[str, int]) -> int | None:
    """The value of `dim` when the named symbols have these `symbol_values`; None if it depends on anything else."""
    result = map_atoms(dim, lambda atom: symbol_values.get(atom.name))
    return result if isinstance(result, int) else None


def _get_terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else ((int(dim), ()),)


def _get_sort_key(dim: Dim) -> tuple[bool, Terms]:
    return isinstance(dim, int), _get_terms(dim)


def _collect_terms(terms: Iterable[tuple[int, Monomial]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for coefficient, atoms in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    nonzero_terms = sorted(((c, atoms) for atoms, c in sums.items() if c), key=lambda term: (-len(term[1]), term[1]))
    if not nonzero_terms or not nonzero_terms[0][1]:
        return sums.get((), 0)
    result = Sym(tuple(nonzero_terms))
    too_large = result.weight > _MAX_WEIGHT or any(c.bit_length() > 256 for c, _ in nonzero_terms)
    return create_unknown_dim(signed=True) if too_large else result


def _derive_atom(kind: str, args: Iterable[Dim], limits: Bounds) -> Dim:
    args = tuple(args)
    atom = _atoms.setdefault((kind, args), Atom(kind, tuple(map(_get_sort_key, args)), limits, args=args))
    return limits[0] if limits[0] == limits[1] else _collect_terms([(1, (atom,))])


@lru_cache(maxsize=4096)
def _add_dims(a: Sym, b: Dim) -> Dim:
    return _collect_terms(a.terms + _get_terms(b))


@lru_cache(maxsize=4096)
def _multiply_dims(a: Sym, b: Dim) -> Dim:
    return _collect_terms((c * d, tuple(sorted(x + y))) for c, x in a.terms for d, y in _get_terms(b))


@lru_cache(maxsize=4096)
def _divide_dims(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Sym):
        exact = _divide_exactly(a, b)
        if exact is not None:
            return exact
        low, high = get_bounds(a)
        magnitude = max(-low, high)
        return _derive_atom("floordiv", (a, b), (0 if low >= 0 and get_bounds(b)[0] >= 0 else -magnitude, magnitude))
    if b < 0:
        return -a // -b
    # Leave only coefficients in [0, b) under the division, so that equal quotients have one canonical form.
    quotient_part = _collect_terms((c // b, atoms) for c, atoms in _get_terms(a))
    rest = _collect_terms((c % b, atoms) for c, atoms in _get_terms(a))
    if isinstance(rest, int):
        return quotient_part
    common = math.gcd(b, *(c for c, atoms in rest.terms if atoms))
    if common > 1:
        return quotient_part + _collect_terms((c // common, atoms) for c, atoms in rest.terms) // (b // common)
    for c, atoms in rest.terms:
        if c == 1 and len(atoms) == 1 and atoms[0].kind == "floordiv" and isinstance(inner := atoms[0].args[1], int):
            return quotient_part + (atoms[0].args[0] + (rest - atoms[0].sym) * inner) // (inner * b)
    low, high = get_bounds(rest)
    return quotient_part + _derive_atom("floordiv", (rest, b), (low // b, high // b))


def _divide_exactly(a: Dim, b: Sym) -> Dim | None:
    """Long division of polynomials; None if something remains."""
    divisor, divisor_atoms = b.terms[0]
    quotient: Dim = 0
    for _ in range(_MAX_WEIGHT):
        if a == 0:
            return quotient
        coefficient, atoms = _get_terms(a)[0]
        if coefficient % divisor or any(atoms.count(atom) < divisor_atoms.count(atom) for atom in divisor_atoms):
            break
        left = list(atoms)
        for atom in divisor_atoms:
            left.remove(atom)
        step = _collect_terms([(coefficient // divisor, tuple(left))])
        quotient, a = quotient + step, a - step * b
    return None


@lru_cache(maxsize=4096)
def _compute_bounds(dim: Dim, depth: int) -> Bounds:
    """Interval arithmetic, tightened by expanding up to `depth` derived atoms, which shows that min(n, 5) - n <= 0."""
    terms = _get_terms(dim)
    low, high = map(sum, zip(*(_compute_term_bounds(*term) for term in terms), strict=True))
    linear = [(c, atoms[0]) for c, atoms in terms if len(atoms) == 1 and atoms[0].args]
    if not depth or not linear or len(terms) == 1:
        return low, high
    c, atom = max(linear, key=lambda term: term[1].weight)
    rest = dim - c * atom.sym
    if atom.kind in ("rescale", "wildcard"):
        return low, high
    if atom.kind != "floordiv":
        lows, highs = zip(*(_compute_bounds(rest + c * arg, depth - 1) for arg in atom.args), strict=True)
        if atom.kind in ("broadcast", "first_nonzero"):
            return max(low, min(lows)), min(high, max(highs))
        choose_bound = min if (atom.kind == "min") == (c > 0) else max
        return max(low, choose_bound(lows)), min(high, choose_bound(highs))
    dividend, divisor = atom.args
    if isinstance(divisor, Sym):
        return low, high
    scaled_low, scaled_high = _compute_bounds(rest * divisor + c * dividend, depth - 1)
    slack = -c * (divisor - 1)  # what the dropped remainder can add
    return max(low, -(-(scaled_low + min(slack, 0)) // divisor)), min(high, (scaled_high + max(slack, 0)) // divisor)


def _compute_term_bounds(coefficient: int, atoms: Monomial) -> Bounds:
    low = high = 1
    for atom in atoms:
        corners = [a * b for a in (low, high) for b in atom.bounds]
        low, high = min(corners), max(corners)
    if atoms and all(atom.bounds[0] >= 0 and atom.bounds[1] <= MAX_SIZE for atom in atoms):
        high = min(high, MAX_SIZE // abs(coefficient) if abs(coefficient) < 2**20 else MAX_SIZE)
    return (low * coefficient, high * coefficient) if coefficient > 0 else (high * coefficient, low * coefficient)
