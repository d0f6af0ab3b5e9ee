"""Brings a decoder and a result with a changed interface to one interface, on which they can be compared."""

from collections.abc import Collection

from onnxgraft.model.decoder.edits import slice_last_logits, unshare_cache_buffers, zero_padded_positions
from onnxgraft.model.decoder.interface import LAST_TOKEN_LOGITS, SHARED_KV_CACHE, find_decoder
from onnxgraft.model.graph import Model

# The rows of a shared buffer beyond the past hold a number that would show in the outputs if they were read.
_SPARE_LENGTH, _SPARE_FILL = 3, 1000.0


def adapt_interface(model: Model, changes: Collection[str]) -> bool:
    """Edit `model` so that it takes an exact past, and returns only what `changes` specify. Return whether it did."""
    if not changes or not (decoder := find_decoder(model)):
        return False
    node_count = sum(1 for _ in model.iter_nodes())
    if LAST_TOKEN_LOGITS in changes and LAST_TOKEN_LOGITS not in model.interface_changes:
        slice_last_logits(model, decoder)
    if SHARED_KV_CACHE in model.interface_changes:
        unshare_cache_buffers(model, decoder, _SPARE_LENGTH, _SPARE_FILL)
    if SHARED_KV_CACHE in changes and decoder.mask:
        zero_padded_positions(model, decoder)
    model.interface_changes = tuple(change for change in changes if change != SHARED_KV_CACHE)
    return sum(1 for _ in model.iter_nodes()) > node_count
