"""Finds the work that a decoder could save with another interface."""

from collections.abc import Iterator

from onnxgraft.model.decoder.interface import SHARED_KV_CACHE, find_decoder, get_input, get_output
from onnxgraft.validators.finding import NodeLocation
from onnxgraft.validators.graph_summary import GraphSummary, format_type


def find_all_logits(summary: GraphSummary) -> Iterator[NodeLocation]:
    model = summary.context.model
    if (decoder := find_decoder(model)) and decoder.caches:
        logits = get_output(model, decoder.logits)
        if not logits.shape or logits.shape[1] != 1:
            yield NodeLocation("output", decoder.logits, format_type(logits))


def find_copied_cache(summary: GraphSummary) -> Iterator[NodeLocation]:
    model = summary.context.model
    decoder = find_decoder(model)
    if decoder and decoder.mask and not decoder.branch_flag and SHARED_KV_CACHE not in model.interface_changes:
        for cache in decoder.caches:
            yield NodeLocation("input", cache.past, format_type(get_input(model, cache.past)))
