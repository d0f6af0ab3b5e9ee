"""Operator traits: the families that analyses and passes test for, and properties of single nodes."""

from collections.abc import Sequence

from onnxgraft.model.graph import Node

PUBLISHED_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def _parse_ops(names: str, domain: str = "") -> tuple[str, ...]:
    return tuple(f"{domain}.{name}" if domain else name for name in names.split())


# They change the shape, and keep the elements and their order.
RESHAPE_OPS = _parse_ops("Reshape Flatten Squeeze Unsqueeze")
VIEW_OPS = ("Identity", *RESHAPE_OPS)
# Each element of their result is an element of their first input.
DATA_MOVEMENT_OPS = (*VIEW_OPS, *_parse_ops("Transpose Expand Tile Slice Split Gather GatherElements GatherND"))

ARITHMETIC_OPS = _parse_ops("Add Sub Mul Div")
COMPARISON_OPS = _parse_ops("Equal Less LessOrEqual Greater GreaterOrEqual")
BINARY_OPS = (
    *ARITHMETIC_OPS,
    *COMPARISON_OPS,
    *_parse_ops("Pow Mod PRelu And Or Xor BitShift BitwiseAnd BitwiseOr BitwiseXor"),
)
VARIADIC_OPS = _parse_ops("Max Min Sum Mean")
BROADCASTING_OPS = frozenset((*BINARY_OPS, *VARIADIC_OPS, "Where"))
REDUCTION_OPS = _parse_ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
""")

MATMUL_OPS = _parse_ops("MatMul MatMulInteger")
CONVOLUTION_OPS = _parse_ops("Conv ConvInteger QLinearConv")
RECURRENT_OPS = _parse_ops("LSTM GRU RNN")
LAYER_NORM_OPS = _parse_ops("LayerNormalization RMSNormalization")
# They sum many products into each element of their result.
ACCUMULATING_OPS = (*_parse_ops("MatMul Gemm Conv Einsum"), *LAYER_NORM_OPS)
# They multiply by a floating-point operand that is usually trained.
WEIGHTED_LAYER_OPS = frozenset(
    (
        *_parse_ops("MatMul Gemm Conv ConvTranspose Einsum"),
        *RECURRENT_OPS,
        *_parse_ops("FusedConv FusedGemm FusedMatMul MatMulNBits", "com.microsoft"),
    )
)
QUANTIZE_OPS = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZE_OPS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")

# An arbitrarily small change of an input can change their result by a whole step.
DISCONTINUOUS_OPS = frozenset(
    (
        *COMPARISON_OPS,
        *_parse_ops("Ceil Floor Round Sign Mod NonZero Unique Range OneHot Shrink ThresholdedRelu"),
        *_parse_ops("NonMaxSuppression BitCast GridSample MaxRoiPool Resize RoiAlign"),
        *_parse_ops("Binarizer TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", "ai.onnx.ml"),
    )
)
# Their kernels bound only the absolute error: ONNX Runtime's Sigmoid is 0 below about -19.
SATURATING_OPS = frozenset(
    (
        *_parse_ops("Sigmoid Tanh Erf Gelu Softmax Softplus Mish Swish HardSigmoid HardSwish"),
        *_parse_ops("Gelu BiasGelu FastGelu QuickGelu", "com.microsoft"),
    )
)
_RANDOM_OPS = frozenset(
    (
        *_parse_ops("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"),
        *_parse_ops("BiasDropout BitmaskBiasDropout BitmaskDropout Sampling", "com.microsoft"),
    )
)


def is_random(node: Node) -> bool:
    """Whether two runs of `node` on the same inputs can differ. Calls of local functions are not followed."""
    op = node.base_op
    if op == "Dropout":
        if (opset := node.pinned_opset) is not None and opset < 7:
            return bool(node.attrs.get("is_test", 0) != 1)
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is not None and (training.const is None or bool(training.const.to_array().any()))
    return op in _RANDOM_OPS or any(is_random(inner) for subgraph in node.list_subgraphs() for inner in subgraph.nodes)


def has_constant_inputs(node: Node) -> bool:
    for value in node.inputs:  # noqa: SIM110  (twice as fast, and it runs for every node)
        if value is not None and value.const is None:
            return False
    return True


def get_principal_dtype(node: Node) -> int:
    """The dtype by which target profiles list the operator of `node`: that of its first data input."""
    position = node.op == "Where"
    return value.dtype if position < len(node.inputs) and (value := node.inputs[position]) else 0


def parse_einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The axis labels of each operand, then of the result: code points for letters, and -n..-1 for an ellipsis."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")

    def parse_term(term: str, ellipsis_rank: int) -> tuple[int, ...]:
        return tuple(
            label for letter in term for label in (range(-ellipsis_rank, 0) if letter == "." else [ord(letter)])
        )

    terms = left.split(",")
    ellipsis_ranks = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return (*map(parse_term, terms, ellipsis_ranks, strict=True), parse_term(right, max(ellipsis_ranks)))
