"""Quantises a model, and counts its QDQ groups. The tests use this too, so it needs nothing of the `bench` extra."""

from collections import Counter
from types import SimpleNamespace

from onnxgraft.model.io.read import read_model


def quantize_model(source, result, feeds):
    from onnxruntime import quantization  # after onnxgraft, which disables its telemetry

    batches = iter([feeds])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(
        source, result, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def count_qdq_groups(model):
    """Count by operator the nodes of `model` with a DequantizeLinear producer and a QuantizeLinear consumer."""
    return Counter(
        node.op
        for node in read_model(model).iter_nodes()
        if any(value and value.producer and value.producer.op == "DequantizeLinear" for value in node.inputs)
        and any(consumer.op == "QuantizeLinear" for consumer in node.outputs[0].uses)
    )
