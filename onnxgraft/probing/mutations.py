"""Variants of a sample that differ from it in one feature. Some are invalid; the prober discards those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
from onnx import AttributeProto, helper

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.model.dtypes import DTYPES
from onnxgraft.probing.samples import Sample

MAX_MUTATED_RANK = 6
_MAX_ATTRIBUTE_VALUES = 6  # tried for one attribute
_VALUES_BY_KIND: dict[str, tuple[float, ...]] = {"int": (0, 1), "float": (0.5, 2.0)}
_CAST_DTYPES = ("float", "float16", "int32", "int64", "uint8", "bool")
_FIXED_ATTRIBUTES = ("to", "dtype", "output_dtype", "seed")  # the key `results` covers output types


def iter_mutants(sample: Sample, siblings: Sequence[Sample]) -> Iterator[Sample]:
    """Yield variants of `sample`. `siblings`, the other samples of its operator, supply attribute values."""
    yield from _vary_cast(sample)
    yield from _vary_operands(sample)
    yield from _vary_attributes(sample, siblings)
    yield from _vary_ranks(sample)


def _copy_sample(sample: Sample) -> Sample:
    model = onnx.ModelProto()
    model.CopyFrom(sample.model)
    return replace(sample, model=model)


def _vary_cast(sample: Sample) -> Iterator[Sample]:
    for source, result in product(_CAST_DTYPES, repeat=2) if sample.op == "Cast" else ():
        yield _set_attribute(sample.with_dtype(DTYPES[source]), "to", helper.make_attribute("to", DTYPES[result]))


def _vary_operands(sample: Sample) -> Iterator[Sample]:
    names = [name for name in sample.node.input if isinstance(sample.arrays.get(name), np.ndarray)]
    variable_names = sample.get_variable_names()
    for name in names:
        if toggled := variable_names ^ {name}:
            yield replace(sample, variable_names=toggled)
        if name not in variable_names:
            yield replace(sample, variable_names=frozenset({name}))
        array = sample.arrays[name]
        if array.dtype == np.int64:
            yield replace(sample, arrays=sample.arrays | {name: array.astype(np.int32)})
            yield replace(sample, arrays=sample.arrays | {name: np.abs(array) if (array < 0).any() else -1 - array})
    for index in range(1, len(sample.node.input)):
        mutant = _copy_sample(sample)
        mutant.node.input[index] = ""
        while not mutant.node.input[-1]:
            del mutant.node.input[-1]
        yield mutant
    if len(sample.node.output) > 1:
        mutant = _copy_sample(sample)
        del mutant.node.output[1:], mutant.model.graph.output[1:]
        yield mutant


def _vary_attributes(sample: Sample, siblings: Sequence[Sample]) -> Iterator[Sample]:
    signature = OPERATORS.get_published_signature(sample.op)
    for name, formal in signature.attributes.items() if signature else ():
        if name in _FIXED_ATTRIBUTES:
            continue
        values = (0, 1, -1) if name == "axis" else _VALUES_BY_KIND.get(formal.kind, ())
        candidates = [
            *(attribute for sibling in siblings for attribute in sibling.node.attribute if attribute.name == name),
            *(helper.make_attribute(name, value) for value in values),
        ]
        distinct = list({attribute.SerializeToString(): attribute for attribute in candidates}.values())
        for attribute in (None, *distinct[:_MAX_ATTRIBUTE_VALUES]):
            yield _set_attribute(sample, name, attribute)


def _set_attribute(sample: Sample, name: str, attribute: AttributeProto | None) -> Sample:
    mutant = _copy_sample(sample)
    del mutant.node.attribute[:]
    mutant.node.attribute.extend(other for other in sample.node.attribute if other.name != name)
    mutant.node.attribute.extend([attribute] if attribute else [])
    return mutant


def _vary_ranks(sample: Sample) -> Iterator[Sample]:
    """Add or remove leading axes: of all the operands of the principal input's rank, then of each operand alone."""
    arrays = {name: array for name, array in sample.arrays.items() if isinstance(array, np.ndarray) and array.size}
    principal_rank = sample.arrays[sample.node.input[sample.principal_index]].ndim
    peers = tuple(name for name, array in arrays.items() if array.ndim == principal_rank)
    for names in dict.fromkeys((peers, *((name,) for name in arrays))):
        is_data = sample.node.input[sample.principal_index] in names
        for rank in range(MAX_MUTATED_RANK + 1 if is_data else principal_rank + 1):
            changed = {name: _set_rank(arrays[name], rank, 2 if is_data else 1) for name in names}
            yield replace(sample, arrays=sample.arrays | changed)


def _set_rank(array: np.ndarray, rank: int, new_dim: int) -> np.ndarray:
    if rank < array.ndim:
        return np.asarray(array[(0,) * (array.ndim - rank)], array.dtype)
    return np.broadcast_to(array, (new_dim,) * (rank - array.ndim) + array.shape).copy()
