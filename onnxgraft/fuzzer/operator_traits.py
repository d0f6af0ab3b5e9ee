"""The operator properties that affect generation and the oracle. Operators are listed by type, without a domain."""

import onnx

from onnxgraft.dsl import syntax as s
from onnxgraft.model.protos import iter_nested


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


ATTENTION_KERNELS = _parse_names("""
    Attention DecoderAttention DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention FlexAttention
    GroupQueryAttention LinearAttention LongformerAttention MultiHeadAttention PackedAttention PackedMultiHeadAttention
    PagedAttention QAttention SparseAttention
""")
# In the inputs of these, -inf and the lowest finite number are ordinary mask values.
MASKABLE_OPS = ATTENTION_KERNELS | _parse_names("Softmax LogSoftmax BiasSoftmax")
MATMUL_OPS = _parse_names("""
    MatMul FusedMatMul FusedMatMulActivation TransposeMatMul DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits
    MatMulBnb4 QLinearMatMul
""")
# Runtimes compute these to a fixed absolute error.
APPROXIMATED_OPS = _parse_names("""
    Sigmoid HardSigmoid QLinearSigmoid Tanh ScaledTanh Erf Elu Selu Celu Gelu BiasGelu BiasSplitGelu FastGelu
    GemmFastGelu QuickGelu Softplus ParametricSoftplus Mish Swish HardSwish Softmax LogSoftmax BiasSoftmax
    QLinearSoftmax SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss Log Log1p LogCumSumExp ReduceLogSum ReduceLogSumExp
    Sin Cos
""")
TRANSCENDENTAL_OPS = APPROXIMATED_OPS | _parse_names("Exp Pow Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh")
RECURRENT_OPS = _parse_names("RNN GRU LSTM")
RANDOM_OPS = _parse_names("""
    Dropout BiasDropout BitmaskDropout BitmaskBiasDropout Bernoulli Multinomial RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike
""")


def strip_domain(op: str) -> str:
    return op.rpartition(".")[2]


def list_op_types(term: s.Syntax) -> list[str]:
    """List the type of every operator in `term` and in the definitions that it uses."""
    calls = (subterm for subterm in s.walk_tree(term, into_definitions=True) if isinstance(subterm, s.Op))
    return [strip_domain(name) for call in calls for name in call.names]


def has_operator(model: onnx.ModelProto, op_types: frozenset[str]) -> bool:
    """Return whether `model` or one of its subgraphs has a node of one of `op_types`."""
    return any(node.op_type in op_types for node in iter_nested(model, onnx.NodeProto))
