"""The passes that change a decoder's interface. The model records each change, so that it is made only once."""

from typing import ClassVar

from onnxgraft.engine.passes.base import Pass
from onnxgraft.errors import InputError
from onnxgraft.model.decoder.edits import MIN_OPSET, share_cache_buffers, slice_last_logits
from onnxgraft.model.decoder.interface import (
    GENERATION_INPUTS,
    LAST_TOKEN_LOGITS,
    SHARED_KV_CACHE,
    Decoder,
    require_decoder,
)


class GenerationInputs(Pass):
    """Adds no node. Shape inference and the rules read the recorded change."""

    change: ClassVar[str] = GENERATION_INPUTS

    def prepare(self) -> int:
        model = self.context.model
        if self.change in model.interface_changes:
            return 0
        decoder = require_decoder(model, self.flag)
        if (opset := model.opsets.get("", 0)) < MIN_OPSET:
            raise InputError(f"'{self.flag}' needs opset {MIN_OPSET} or later, but the model has opset {opset}")
        self._edit_graph(decoder)
        model.interface_changes += (self.change,)
        return 1

    def _edit_graph(self, decoder: Decoder) -> None:
        pass


class LastTokenLogits(GenerationInputs):
    change = LAST_TOKEN_LOGITS

    def _edit_graph(self, decoder: Decoder) -> None:
        slice_last_logits(self.context.model, decoder)


class SharedCache(GenerationInputs):
    change = SHARED_KV_CACHE

    def _edit_graph(self, decoder: Decoder) -> None:
        share_cache_buffers(self.context.model, decoder)
