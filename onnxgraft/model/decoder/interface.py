"""Recognises a decoder by the conventional names of its inputs and outputs."""

import re
from dataclasses import dataclass

from onnx import TensorProto, ValueInfoProto

from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model, Node, Value

# The entries of `Model.interface_changes`.
GENERATION_INPUTS, LAST_TOKEN_LOGITS, SHARED_KV_CACHE = "generation-inputs", "last-token-logits", "shared-kv-cache"

_CACHE_PREFIX = re.compile(r"(past|present)(_key_values?(?=[._]\d))?")
_APPENDING_OPS = ("Concat", "Attention", "MultiHeadAttention", "GroupQueryAttention")


@dataclass(frozen=True)
class Cache:
    """The output `present` of one step is the input `past` of the next. Tokens lie along `axis`."""

    past: str
    present: str
    axis: int


@dataclass(frozen=True)
class Decoder:
    """The names of a decoder's inputs and outputs."""

    tokens: str  # [batch, sequence], or embeddings of shape [batch, sequence, width]
    logits: str  # [batch, sequence, vocabulary]
    mask: str | None  # [batch, past + sequence]
    positions: str | None  # [batch, sequence]
    branch_flag: str | None  # of a merged decoder: false in the first step, which ignores the past
    caches: tuple[Cache, ...]  # to which each step appends
    encoder_caches: tuple[Cache, ...]  # that only the first step computes


def find_decoder(model: Model) -> Decoder | None:
    """Return the decoder interface of `model`, or None if it has none."""
    inputs = {value.name: value.declared for value in model.graph.inputs if value.declared}
    outputs = {info.name: info for info in model.graph.output_infos}

    def find_input(ranks: tuple[int, ...], *names: str) -> str | None:
        return next((name for name in names if name in inputs and _get_rank(inputs[name]) in ranks), None)

    tokens = find_input((2,), "decoder_input_ids", "input_ids") or find_input((3,), "inputs_embeds")
    presents = {_CACHE_PREFIX.sub("", name, 1): name for name in outputs if name.startswith("present")}
    caches = [
        Cache(name, presents[suffix], _find_sequence_axis(info))
        for name, info in inputs.items()
        if name.startswith("past") and (suffix := _CACHE_PREFIX.sub("", name, 1)) in presents and _get_rank(info) >= 3
    ]
    candidates = [name for name in outputs if name == "logits" or (caches and not name.startswith("present"))]
    logits = next((name for name in sorted(candidates, key="logits".__ne__) if _get_rank(outputs[name]) == 3), None)
    if not tokens or not logits:
        return None
    branch_flag = find_input((0, 1), "use_cache_branch")
    encoder_caches = tuple(cache for cache in caches if re.search("encoder|cross", cache.past))
    return Decoder(
        tokens,
        logits,
        find_input((2,), tokens.replace("input_ids", "attention_mask").replace("inputs_embeds", "attention_mask")),
        find_input((2,), "position_ids"),
        branch_flag if branch_flag and inputs[branch_flag].type.tensor_type.elem_type == TensorProto.BOOL else None,
        tuple(cache for cache in caches if cache not in encoder_caches),
        encoder_caches,
    )


def require_decoder(model: Model, flag: str) -> Decoder:
    """Return the decoder interface of `model`, or raise `InputError` with the reason why `flag` does not apply."""
    if not (decoder := find_decoder(model)):
        raise InputError(f"'{flag}' needs a decoder, with an input 'input_ids' and an output 'logits' of rank 3")
    for cache in () if SHARED_KV_CACHE in model.interface_changes else decoder.caches:
        node = _find_producer(get_output(model, cache.present))
        if not node or node.base_op.rpartition(".")[2] not in _APPENDING_OPS:
            raise InputError(f"'{flag}' needs a cache that grows, but no node appends to '{cache.present}'")
    return decoder


def get_input(model: Model, name: str) -> Value:
    return next(value for value in model.graph.inputs if value.name == name)


def get_output_index(model: Model, name: str) -> int:
    return [info.name for info in model.graph.output_infos].index(name)


def get_output(model: Model, name: str) -> Value:
    return model.graph.outputs[get_output_index(model, name)]


def _find_producer(value: Value | None) -> Node | None:
    """Return the producer of `value`, looking through copies, and into the branch that uses the past."""
    while value and (node := value.producer) and node.base_op in ("Identity", "Cast", "If"):
        value = node.attrs["then_branch"].outputs[value.index] if node.base_op == "If" else node.inputs[0]
    return value.producer if value else None


def _get_rank(info: ValueInfoProto) -> int:
    tensor_type = info.type.tensor_type
    return len(tensor_type.shape.dim) if tensor_type.HasField("shape") else -1


def _find_sequence_axis(info: ValueInfoProto) -> int:
    """Return the second last axis, unless it is static and another axis after the batch is not."""
    dims = info.type.tensor_type.shape.dim
    dynamic_axes = [axis for axis, dim in enumerate(dims) if axis and not dim.HasField("dim_value")]
    return len(dims) - 2 if len(dims) - 2 in dynamic_axes or not dynamic_axes else dynamic_axes[-1]
