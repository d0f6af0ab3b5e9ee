"""Matrix multiplication, convolution, pooling, normalisation and attention."""

from onnxgraft.fuzzer.generation.families.common import draw_axis, get_min_rank, get_requested_shape, register_family
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape

_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid")
_EQUATIONS = (
    "ij,jk->ik bij,bjk->bik bhid,bhjd->bhij ij,kj->ik i,j->ij ij,ij->i bij,jk->bik ij->ji ij->i ...ij,...jk->...ik"
)


def _transpose_last_two(shape: Shape, is_transposed: object) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed and len(shape) > 1 else shape


@register_family("MatMul FusedMatMul MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul Gemm FusedGemm")
def _build_matmul(builder: NodeBuilder) -> None:
    choices, is_gemm = builder.choices, builder.op.endswith("Gemm")
    transposes = [builder.add_setting(name, choices.draw_index(name, 2)) for name in ("transA", "transB")]
    builder.add_setting("transBatchA", 0), builder.add_setting("transBatchB", 0)
    output_shape = get_requested_shape(builder, rank=2) if is_gemm else builder.request.shape
    first, second = builder.sort_by_freedom((0, 1))
    inner, outer = (
        builder.solver.draw_dim(choices),
        [builder.solver.draw_dim(choices), builder.solver.draw_dim(choices)],
    )
    batch: Shape = builder.solver.draw_shape(choices, choices.choose_weighted("batch", {0: 4, 1: 4, 2: 3}))
    vector = None if is_gemm else choices.choose_weighted("vector", {None: 12, 0: 1, 1: 1})
    if output_shape is not None:
        vector = None if len(output_shape) > 1 else vector or 0
        batch, outer = output_shape[:-2], list((output_shape * 2 or (1, 1))[-2:])
    for position in (first, second):
        matrix = (outer[0], inner) if position == 0 else (inner, outer[1])
        if position == second and output_shape is not None and output_shape[:-2] != batch:
            batch = output_shape[:-2]
        elif position == second:
            batch = (
                ()
                if is_gemm or choices.draw_boolean("flat", 0.5 if position else 0.1)
                else builder.draw_broadcastable_shape(batch, output_shape is None)
                if choices.draw_boolean("broadcast", 0.4)
                else batch
            )
        requested = (
            (inner,)
            if vector == position or output_shape == ()
            else _transpose_last_two(batch + matrix, transposes[position])
        )
        actual = _transpose_last_two(builder.add_input(position, requested), transposes[position])
        inner, batch = actual[-1 if position == 0 or len(actual) == 1 else -2], actual[:-2]
        outer[position] = actual[position - 2] if len(actual) > 1 else 1
    builder.set_presence("activation")
    builder.add_setting("activation", choices.choose("activation", _ACTIVATIONS))
    columns = (outer[1],)
    for position, formal in enumerate(builder.call.signature.inputs[2:], 2):
        per_column = formal.name.startswith("b_") and builder.choices.with_scope(builder.call.key).draw_boolean(
            "per column", 0.3
        )
        shape = (
            builder.draw_broadcastable_shape(tuple(outer))
            if is_gemm
            else columns
            if per_column or formal.name == "bias"
            else ()
        )
        builder.add_input(position, shape, "positive" if "scale" in formal.name else "")


def _draw_equation(builder: NodeBuilder) -> str:
    choices = builder.choices
    terms = [choices.shuffle("label", "ijkb")[: choices.draw_integer("labels", 1, 3)] for _ in builder.inputs]
    terms = [term + term[:1] if choices.draw_boolean("diagonal", 0.1) else term for term in terms]
    labels = sorted({label for term in terms for label in term})
    result = choices.shuffle("kept", labels)[choices.draw_integer("summed", 0, min(2, len(labels))) :]
    return ",".join(map("".join, terms)) + ("" if choices.draw_boolean("implicit", 0.15) else f"->{''.join(result)}")


@register_family("Einsum")
def _build_einsum(builder: NodeBuilder) -> None:
    common_equations = [equation for equation in _EQUATIONS.split() if equation.count(",") == len(builder.inputs) - 1]
    is_common = common_equations and not builder.choices.draw_boolean("random equation", 0.6)
    equation = builder.add_setting(
        "equation", builder.choices.choose("equation", common_equations) if is_common else _draw_equation(builder)
    )
    dims: dict[str, int] = {}
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    for position in builder.sort_by_freedom(range(len(terms))):
        requested = [
            dims.setdefault(letter, builder.solver.draw_dim(builder.choices) or 1) for letter in terms[position]
        ]
        actual = builder.add_input(position, requested)
        dims.update(zip(terms[position], actual, strict=False))


def _add_window_attributes(builder: NodeBuilder, result: Shape, kernel: Shape, shrinks: bool = True) -> Shape:
    """Add the attributes of a sliding window `kernel`, and return input spatial dimensions that give `result`."""
    choices, rank = builder.choices, len(kernel)

    def add_per_axis_attribute(name: str, count: int, default: int, others: dict[int, float]) -> Shape:
        proposal = [choices.choose_weighted(name, {default: 5, **others}) for _ in range(count)]
        return tuple(builder.add_setting(name, tuple(proposal), (default,) * count))

    strides, dilations = (
        add_per_axis_attribute("strides", rank, 1, {2: 2, 3: 0.3}),
        add_per_axis_attribute("dilations", rank, 1, {2: 1}),
    )
    modes = {"NOTSET": 4, "SAME_UPPER": 1, "VALID": 1, "SAME_LOWER": 1}
    is_auto_padded = builder.add_setting("auto_pad", choices.choose_weighted("auto_pad", modes)) != "NOTSET"
    if is_auto_padded and not builder.set_presence("pads", False):
        builder.assigned.add("pads")
    pads = (
        (0,) * 2 * rank
        if "pads" in builder.assigned
        else add_per_axis_attribute("pads", 2 * rank, 0, {1: 4 * (min(kernel) > 1)})
    )
    if not shrinks:
        return result
    extents = [
        (dim - 1) * dilation + 1 - before - after
        for dim, dilation, before, after in zip(kernel, dilations, pads, pads[rank:], strict=False)
    ]
    return tuple(
        max(1, (dim - 1) * stride + extent + choices.draw_index("remainder", stride))
        for dim, stride, extent in zip(result, strides, extents, strict=True)
    )


def _draw_spatial_shape(builder: NodeBuilder, *known: Shape | None) -> Shape:
    """Return the requested output shape, at the rank that `known` shapes and the pattern's attribute lists imply."""
    ranks = [len(shape) for shape in known if shape]
    ranks += [count + 2 for name in ("kernel_shape", "strides", "dilations") if (count := builder.get_length(name))]
    ranks += [count // 2 + 2 for count in [builder.get_length("pads")] if count]
    default_rank = (
        len(builder.request.shape or ())
        if 3 <= len(builder.request.shape or ()) <= 5
        else builder.choices.choose_weighted("rank", {4: 6, 3: 4, 5: 0.5})
    )
    return tuple(
        max(1, dim)
        for dim in get_requested_shape(builder, rank=next((rank for rank in ranks if rank > 2), default_rank)) or ()
    )


@register_family("Conv ConvTranspose ConvInteger FusedConv")
def _build_convolution(builder: NodeBuilder) -> None:
    choices, is_transposed = builder.choices, builder.op == "ConvTranspose"
    typed = [builder.predict_shape(position) for position in (0, 1) if not builder.has_free_rank(position)]
    batch, filters, *result = _draw_spatial_shape(builder, *typed)
    kernel = builder.get_fixed_setting("kernel_shape") or tuple(
        choices.choose_weighted("kernel", {1: 3, 2: 2, 3: 3}) for _ in result
    )
    groups = builder.get_fixed_setting("group") or choices.choose(
        "group", [1, 1, *(count for count in (2, 3, filters) if filters % count == 0)]
    )
    filters, channels = (
        -(-filters // groups) * groups,
        groups * max(1, builder.solver.draw_dim(choices) if groups == 1 else choices.draw_integer("depth", 1, 2)),
    )

    def get_weight_shape() -> Shape:
        return (channels, filters // groups, *kernel) if is_transposed else (filters, channels // groups, *kernel)

    weight_shape = builder.predict_shape(1, get_weight_shape()) or ()
    if weight_shape != get_weight_shape() or builder.sort_by_freedom((0, 1))[0] == 1:
        weight_shape = builder.add_input(1, get_weight_shape())
        channels, kernel = weight_shape[0] if is_transposed else weight_shape[1] * groups, weight_shape[2:]
    channels = builder.add_input(
        0, (batch, channels, *_add_window_attributes(builder, tuple(result), kernel, not is_transposed))
    )[1]
    groups = builder.add_setting("group", groups if channels % groups == 0 else 1)
    actual = builder.add_input(1, get_weight_shape())
    builder.add_setting("kernel_shape", actual[2:])
    builder.set_presence("activation")
    builder.add_setting("activation", choices.choose("activation", _ACTIVATIONS))
    builder.add_input(2, () if builder.op == "ConvInteger" else (actual[1] * groups if is_transposed else actual[0],))
    builder.add_input(3, ()) if builder.op == "ConvInteger" else builder.set_presence(3, False)


@register_family("MaxPool AveragePool LpPool")
def _build_pool(builder: NodeBuilder) -> None:
    batch, channels, *result = _draw_spatial_shape(
        builder, None if builder.has_free_rank(0) else builder.predict_shape(0)
    )
    kernel = builder.add_setting(
        "kernel_shape", tuple(builder.choices.choose_weighted("kernel", {2: 3, 1: 2, 3: 3}) for _ in result)
    )
    builder.add_input(0, (batch, channels, *_add_window_attributes(builder, tuple(result), kernel)))


@register_family("GlobalAveragePool GlobalMaxPool GlobalLpPool LRN")
def _build_global_pool(builder: NodeBuilder) -> None:
    shape = _draw_spatial_shape(builder)
    builder.add_input(
        0, shape if builder.op == "LRN" else shape[:2] + builder.solver.draw_shape(builder.choices, len(shape) - 2)
    )


@register_family("BatchNormalization InstanceNormalization GroupNormalization")
def _build_channel_norm(builder: NodeBuilder) -> None:
    channels = builder.add_input(0, get_requested_shape(builder, 2 if builder.op == "BatchNormalization" else 3))[1]
    for position in range(1, len(builder.inputs)):
        builder.add_input(position, (channels,), "positive" if position == 4 else "")
    builder.add_setting(
        "num_groups", builder.choices.choose("groups", [count for count in range(1, 9) if channels % count == 0])
    )
    builder.add_setting("training_mode", int(len(builder.call.outputs) > 1))


@register_family("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _build_layer_norm(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis")))))
    row = shape[
        builder.add_setting(
            "axis", draw_axis(builder, len(shape)) if builder.choices.draw_boolean("inner", 0.4) else -1
        ) :
    ]
    for position in (1, 2):
        builder.add_input(
            position, builder.draw_broadcastable_shape(row) if builder.choices.draw_boolean("broadcast", 0.15) else row
        )


@register_family("SkipLayerNormalization SkipSimplifiedLayerNormalization BiasGelu FastGelu")
def _build_fused_row_op(builder: NodeBuilder) -> None:
    shape = builder.add_input(
        0, get_requested_shape(builder, rank=3) if "Skip" in builder.op else get_requested_shape(builder, 1)
    )
    for position in range(1, len(builder.inputs)):
        builder.add_input(position, shape if position == 1 and "Skip" in builder.op else shape[-1:])


@register_family("Attention MultiHeadAttention")
def _build_attention(builder: NodeBuilder) -> None:
    choices, is_standard_op = builder.choices, builder.op == "Attention"
    is_3d = not is_standard_op or bool(builder.set_presence("q_num_heads", choices.draw_boolean("flat", 0.4)))
    batch, rows, keys, depth, kv_heads = (max(1, builder.solver.draw_dim(choices)) for _ in range(5))
    heads = kv_heads * (choices.choose("repeats", (1, 1, 2)) if is_standard_op else 1)
    if is_3d:
        builder.set_presence("kv_num_heads")
        heads = builder.add_setting("q_num_heads" if is_standard_op else "num_heads", heads, heads)
        kv_heads = builder.add_setting("kv_num_heads", kv_heads, heads)
    query = builder.add_input(0, (batch, rows, heads * depth) if is_3d else (batch, heads, rows, depth))
    batch, rows, depth = query[0], query[-2], query[-1] // (heads if is_3d else 1)
    heads, kv_heads = (heads, kv_heads) if is_3d or query[1] == heads else (query[1], query[1])
    key = builder.add_input(1, (batch, keys, kv_heads * depth) if is_3d else (batch, kv_heads, keys, depth))
    builder.add_input(2, key)
    for position, formal in enumerate(builder.call.signature.inputs[3:], 3):
        if formal.name in ("attn_mask", "attention_bias"):
            builder.add_input(
                position, (choices.choose("batch", (batch, 1)), choices.choose("heads", (heads, 1)), rows, key[-2])
            )
        elif builder.set_presence(position, False):
            builder.add_input(position, (3 * query[-1],) if formal.name == "bias" else key)
    builder.add_setting("scale", choices.choose("scale", (0.5, 1.0, 0.25)))
    builder.add_setting("softcap", choices.choose("softcap", (0.0, 0.0, 2.0)))


@register_family("RotaryEmbedding")
def _build_rotary_embedding(builder: NodeBuilder) -> None:
    batch, heads, rows, depth = get_requested_shape(builder, rank=4) or ()
    batch, heads, rows, depth = builder.add_input(0, (batch or 1, heads or 1, rows or 1, max(2, depth + depth % 2)))
    position_ids, *tables = (3, 1, 2) if builder.op == "RotaryEmbedding" else (1, 2, 3)
    builder.add_setting(position_ids, [[*range(rows)]] * batch)
    for position in tables:
        builder.add_input(position, (rows, depth // 2) if builder.has(position_ids) else (batch, rows, depth // 2))
    builder.add_setting("num_heads", heads)
