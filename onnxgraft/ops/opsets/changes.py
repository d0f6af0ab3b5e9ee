"""Version adapters: how each operator's signature or semantics changed between opsets, beyond what schemas record."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from onnxgraft.ops.opsets.conversion import InexactError, NodeConversion, require_exact
from onnxgraft.ops.opsets.schemas import NEWEST_OPSET
from onnxgraft.ops.traits import REDUCTION_OPS

Adapter = Callable[[NodeConversion], None]


class Change(NamedTuple):
    opset: int  # the first with the new form
    upgrade: Adapter | None  # old form to new; None if the new form only allows more
    downgrade: Adapter


def _reject_conversion(_: NodeConversion) -> None:
    raise InexactError


def _skip_conversion(_: NodeConversion) -> None:
    """The node is identical in both forms."""


def _declare_relaxation(opset: int, fits_old_form: Callable[[NodeConversion], object]) -> Change:
    return Change(opset, None, lambda node: node.add_precondition(fits_old_form(node)))


def _declare_new_values(opset: int, name: str, *values: str) -> Change:
    return _declare_relaxation(opset, lambda node: node.attrs.get(name) not in values)


def _declare_redundant_attribute(opset: int, name: str, when: Callable[[NodeConversion], object]) -> Change:
    """A new attribute `name` that has no effect on nodes that satisfy `when`, whatever its value."""

    def downgrade_node(node: NodeConversion) -> None:
        if name in node.attrs and when(node):
            del node.attrs[name]

    return Change(opset, None, downgrade_node)


def _declare_rename(opset: int, old: str, new: str) -> Change:
    return Change(opset, lambda node: setattr(node, "op", new), lambda node: setattr(node, "op", old))


def _declare_new_defaults(opset: int, **attrs: Any) -> Change:
    """New attributes whose defaults differ from the old behaviour, which `attrs` select."""

    def downgrade_node(node: NodeConversion) -> None:
        require_exact(all(node.attrs.pop(name, None) == value for name, value in attrs.items()))

    return Change(opset, lambda node: node.attrs.update(attrs), downgrade_node)


def _declare_attribute_to_input(
    opset: int, name: str, index: int, dtype: type | None = np.int64, *, rank: int = 1, is_scalar: bool = False
) -> Change:
    """The attribute `name` became the input at `index`, of `rank` and `dtype` (None for the dtype of the data)."""

    def upgrade_node(node: NodeConversion) -> None:
        if (value := node.get_attr(name)) is not None:
            require_exact(value != () and (dtype or node.get_dtype()))
            with np.errstate(over="ignore"):
                node.set_constant(
                    index, np.array(value, dtype or helper.tensor_dtype_to_np_dtype(node.get_dtype()), ndmin=rank)
                )
            del node.attrs[name]

    def downgrade_node(node: NodeConversion) -> None:
        if (array := node.pop_constant(index)) is not None:
            require_exact(array.size == 1 if is_scalar else array.size)
            if array.dtype == np.float64:  # attributes have single precision
                with np.errstate(over="ignore"):
                    require_exact(np.array_equal(array.astype(np.float32), array, equal_nan=True))
            node.attrs[name] = array.item() if is_scalar else tuple(array.ravel().tolist())

    return Change(opset, upgrade_node, downgrade_node)


def _normalize_axes(node: NodeConversion) -> None:
    for name in ("axis", "axes"):
        value = node.attrs.get(name)
        axes = value if isinstance(value, tuple) else (value,) if isinstance(value, int) else ()
        if any(isinstance(axis, int) and axis < 0 for axis in axes):
            rank = node.get_rank()
            if rank is not None and node.op == "Unsqueeze":
                rank += len(axes)
            if rank is None or min(axes) < -rank:
                node.add_precondition(False)
            else:
                axes = tuple(axis + rank if axis < 0 else axis for axis in axes)
                node.attrs[name] = axes if isinstance(value, tuple) else axes[0]


def _normalize_indices(node: NodeConversion) -> None:
    indices, size = node.get_constant(1), node.get_static_dim(node.attrs.get("axis", 0))
    if indices is not None and size is not None and -size <= indices.min(initial=0) < 0:
        node.set_constant(1, np.where(indices < 0, indices + size, indices))
    else:
        node.add_precondition(_is_at_least(node, 1, 0))


def _is_at_least(node: NodeConversion, index: int, min_value: int) -> bool:
    return (array := node.get_constant(index)) is not None and bool((array >= min_value).all())


def _is_nonzero(node: NodeConversion, index: int) -> bool:
    return (array := node.get_constant(index)) is not None and bool(array.all())


def _has_equal_shapes(node: NodeConversion) -> bool:
    shape = node.get_shape()
    return shape is not None and all(node.get_shape(i) == shape for i in range(len(node.inputs)))


def _upgrade_softmax(node: NodeConversion) -> None:
    """The old form works on all axes from `axis` on at once: that is one axis if the others have size 1."""
    axis, shape = node.get_attr("axis", 1), node.get_shape()
    if axis != -1:
        if shape is None or not -len(shape) <= axis < len(shape):
            raise InexactError
        non_unit_axes = [index for index in range(axis, len(shape) if axis >= 0 else 0) if shape[index] != 1]
        require_exact(len(non_unit_axes) <= 1)
        node.attrs["axis"] = non_unit_axes[0] if non_unit_axes else axis


def _downgrade_softmax(node: NodeConversion) -> None:
    axis, shape = node.attrs.setdefault("axis", -1), node.get_shape()
    if axis != -1:
        node.add_precondition(
            shape is not None and isinstance(axis, int) and all(size == 1 for size in shape[axis:][1:])
        )


def _make_clip_bounds_adapter(of_attributes: bool) -> Adapter:
    """An omitted bound was float's largest number, and became that of the data's type."""

    def add_explicit_bounds(node: NodeConversion) -> None:
        require_exact(node.get_dtype() or not of_attributes)
        if node.get_dtype() in (TensorProto.FLOAT16, TensorProto.DOUBLE):
            dtype = helper.tensor_dtype_to_np_dtype(node.get_dtype())
            for index, name, sign in ((1, "min", -1), (2, "max", 1)):
                if node.get_input(index) is None and name not in node.attrs:
                    with np.errstate(over="ignore"):
                        node.set_constant(
                            index, np.array(sign * np.finfo(np.float32 if of_attributes else dtype).max, dtype)
                        )

    return add_explicit_bounds


def _upgrade_pad_zero(node: NodeConversion) -> None:
    if not node.get_dtype() and node.get_attr("value") == 0:  # the default needs no type
        del node.attrs["value"]


def _downgrade_pad_axes(node: NodeConversion) -> None:
    if (axes := node.pop_constant(3)) is not None:
        pads, rank = node.get_constant(1), node.get_rank()
        if pads is None or rank is None or axes.ndim != 1 or pads.size != 2 * axes.size:
            raise InexactError
        require_exact(((axes >= -rank) & (axes < rank)).all())
        full = np.zeros((2, rank), np.int64)
        full[:, axes] = pads.reshape(2, -1)
        node.set_constant(1, full.ravel())


def _downgrade_slice_axes(node: NodeConversion) -> None:
    axes, rank = node.get_constant(3), node.get_rank()
    # At opset 10, a sliced axis is inferred to keep its name, and ONNX Runtime then shares buffers of unequal size.
    dims = (node.inputs[0] and node.inputs[0].shape) or ()
    sliced_axes = range(len(dims)) if axes is None else axes.ravel() % max(len(dims), 1)
    node.add_precondition(all(type(size) is int for axis, size in enumerate(dims) if axis in sliced_axes))
    if axes is not None and rank and -rank <= axes.min(initial=0) < 0:
        node.set_constant(3, np.where(axes < 0, axes + rank, axes))
    else:
        node.add_precondition(node.get_input(3) is None or _is_at_least(node, 3, 0))


def _downgrade_slice_steps(node: NodeConversion) -> None:
    require_exact((steps := node.pop_constant(4)) is None or (steps == 1).all())


def _downgrade_reduce_axes(node: NodeConversion) -> None:
    if node.get_shape(1) == (0,):
        node.set_constant(1, None)
    elif node.get_input(1):
        node.attrs.pop("noop_with_empty_axes", None)


def _upgrade_split(node: NodeConversion) -> None:
    if node.get_input(1) is None:
        node.attrs.setdefault("num_outputs", len(node.outputs))


def _downgrade_split(node: NodeConversion) -> None:
    node.attrs.pop("num_outputs", None)
    if node.get_input(1) is None:  # the old form has no shorter last part
        size = node.get_static_dim(node.attrs.get("axis", 0))
        node.add_precondition(size is not None and size % len(node.outputs) == 0)


def _upgrade_dropout_mask(node: NodeConversion) -> None:
    require_exact(not any(mask.used for mask in node.outputs[1:]))
    del node.outputs[1:]


def _upgrade_batch_norm_spatial(node: NodeConversion) -> None:
    require_exact(node.get_attr("spatial", 1) == 1)
    node.attrs.pop("spatial", None)


def _upgrade_batch_norm_training(node: NodeConversion) -> None:
    require_exact(not any(value.name or value.used for value in node.outputs[1:]))  # more outputs meant training
    del node.outputs[1:]


def _upgrade_dft(node: NodeConversion) -> None:
    node.attrs.setdefault("axis", 1)


def _downgrade_dft(node: NodeConversion) -> None:
    node.attrs.setdefault("axis", -2)


def _make_mode_adapter(names: dict[str, str]) -> Adapter:
    def rename_mode(node: NodeConversion) -> None:
        if (mode := node.get_attr("mode")) in names:
            node.attrs["mode"] = names[mode]

    return rename_mode


def _is_floor_rounding(node: NodeConversion) -> bool:
    """Before opset 11, "nearest" rounded up when it shrank an axis and down otherwise."""
    return node.get_attr("mode", "nearest") == "linear" or _is_at_least(node, 1, 1)


def _upgrade_resize(node: NodeConversion) -> None:
    require_exact(node.get_attr("mode", "nearest") in ("nearest", "linear"))
    require_exact(node.op == "Upsample" or _is_floor_rounding(node))
    node.op = "Resize"
    node.inputs.insert(1, None)
    node.attrs["coordinate_transformation_mode"] = "asymmetric"
    if node.get_attr("mode") != "linear":
        node.attrs["nearest_mode"] = "floor"


def _downgrade_resize(node: NodeConversion) -> None:
    mode, rounding = node.get_attr("mode", "nearest"), node.attrs.pop("nearest_mode", None)
    require_exact(len(node.inputs) == 3 and node.attrs.pop("coordinate_transformation_mode", None) == "asymmetric")
    require_exact(mode == "linear" or (mode, rounding) == ("nearest", "floor"))
    del node.inputs[1]
    node.add_precondition(_is_floor_rounding(node))


def _upgrade_resize_placeholders(node: NodeConversion) -> None:
    mode = node.get_attr("coordinate_transformation_mode")
    require_exact(mode != "tf_half_pixel_for_nn")
    if mode != "tf_crop_and_resize":
        node.set_constant(1, None)
    if node.get_shape(3) == (0,):
        node.set_constant(3, None)
    if node.get_input(3):
        node.set_constant(2, None)


def _downgrade_resize_placeholders(node: NodeConversion) -> None:
    for index in (1, 2):
        if node.get_input(index) is None:
            node.set_constant(index, np.zeros(0, np.float32))


def _downgrade_upsample(node: NodeConversion) -> None:
    node.op = "Upsample"
    node.add_precondition(_is_at_least(node, 1, 1))


def _is_per_tensor(node: NodeConversion) -> bool:
    return node.get_shape(1) in ((), (1,))


def _is_undilated(node: NodeConversion) -> bool:
    return isinstance(dilations := node.attrs["dilations"], tuple) and set(dilations) == {1}


_NEGATIVE_AXES = Change(11, None, _normalize_axes)
_NEGATIVE_INDICES = Change(11, None, _normalize_indices)
_SCATTER_REDUCTIONS = [
    _declare_new_values(18, "reduction", "max", "min"),
    _declare_relaxation(29, lambda node: node.attrs.get("reduction", "none") in ("none", "add", "mul", "max", "min")),
]
_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

# Each list is in upgrade order; a downgrade applies it in reverse.
_CHANGES: dict[str, list[Change]] = {
    **{op: [_NEGATIVE_AXES] for op in ("ArgMax", "ArgMin", "Compress", "Concat", "Flatten")},
    **{op: [_declare_relaxation(8, _has_equal_shapes)] for op in ("Max", "Mean", "Min", "Sum")},
    **{
        op: [_NEGATIVE_AXES, Change(13, _upgrade_softmax, _downgrade_softmax)]
        for op in ("Hardmax", "LogSoftmax", "Softmax")
    },
    **{op: [_NEGATIVE_AXES, _declare_attribute_to_input(13, "axes", 1)] for op in ("Squeeze", "Unsqueeze")},
    **{
        op: [_declare_relaxation(13, _is_per_tensor), _declare_redundant_attribute(13, "axis", _is_per_tensor)]
        for op in ("DequantizeLinear", "QuantizeLinear")
    },
    **{
        op: [_declare_redundant_attribute(opset, "dilations", _is_undilated)]
        for op, opset in (("MaxPool", 10), ("LpPool", 18), ("AveragePool", 19))
    },
    **{
        op: [_NEGATIVE_AXES, _declare_attribute_to_input(opset, "axes", 1), Change(opset, None, _downgrade_reduce_axes)]
        for op in REDUCTION_OPS
        for opset in [13 if op == "ReduceSum" else 18]
    },
    "BatchNormalization": [
        Change(9, _upgrade_batch_norm_spatial, _skip_conversion),
        Change(14, _upgrade_batch_norm_training, _skip_conversion),
    ],
    "Clip": [
        _declare_attribute_to_input(11, "min", 1, None, rank=0, is_scalar=True),
        _declare_attribute_to_input(11, "max", 2, None, rank=0, is_scalar=True),
        Change(11, _make_clip_bounds_adapter(of_attributes=True), _make_clip_bounds_adapter(of_attributes=False)),
    ],
    "DFT": [
        Change(20, _upgrade_dft, _downgrade_dft),
        _declare_attribute_to_input(20, "axis", 2, rank=0, is_scalar=True),
    ],
    "Dropout": [
        Change(10, _upgrade_dropout_mask, _skip_conversion),  # the mask had the data's type
        Change(
            12, _upgrade_dropout_mask, lambda node: node.add_precondition(len(node.outputs) == 1)
        ),  # and no defined values
        _declare_attribute_to_input(12, "ratio", 1, np.float32, rank=0, is_scalar=True),
    ],
    "Gather": [_NEGATIVE_INDICES],
    "Gemm": [_declare_relaxation(29, lambda node: node.get_rank() in (2, None))],
    "GridSample": [
        Change(
            20,
            _make_mode_adapter({"bilinear": "linear", "bicubic": "cubic"}),
            _make_mode_adapter({"linear": "bilinear", "cubic": "bicubic"}),
        ),
        _declare_relaxation(20, lambda node: 4 in (node.get_rank(0), node.get_rank(1))),
    ],
    "GroupNormalization": [Change(21, _reject_conversion, _reject_conversion)],  # scale and bias were per group
    "HammingWindow": [_declare_new_defaults(29, alpha=float(np.float32(25 / 46)), beta=float(np.float32(21 / 46)))],
    "Mod": [_declare_relaxation(28, lambda node: node.attrs.get("fmod") or node.get_dtype() not in _FLOATS)],
    "OneHot": [Change(11, _reject_conversion, _reject_conversion)],  # a negative index selected nothing
    "Pad": [
        Change(11, _upgrade_pad_zero, _skip_conversion),
        _declare_attribute_to_input(11, "pads", 1),
        _declare_attribute_to_input(11, "value", 2, None, rank=0, is_scalar=True),
        Change(18, None, _downgrade_pad_axes),
        _declare_new_values(19, "mode", "wrap"),
    ],
    "Reshape": [_declare_redundant_attribute(14, "allowzero", lambda node: _is_nonzero(node, 1))],
    "Resize": [
        _declare_attribute_to_input(9, "scales", 1, np.float32),
        Change(10, _skip_conversion, _downgrade_upsample),
        Change(11, _upgrade_resize, _downgrade_resize),
        Change(13, _upgrade_resize_placeholders, _downgrade_resize_placeholders),
        _declare_new_values(19, "coordinate_transformation_mode", "half_pixel_symmetric"),
        Change(NEWEST_OPSET + 1, _upgrade_resize_placeholders, _skip_conversion),  # exporters write them at every opset
    ],
    "RoiAlign": [_declare_new_defaults(16, coordinate_transformation_mode="output_half_pixel")],
    "Scan": [Change(9, _reject_conversion, _reject_conversion)],  # it had a batch axis
    "ScatterElements": [
        _declare_rename(11, "Scatter", "ScatterElements"),
        _NEGATIVE_AXES,
        _NEGATIVE_INDICES,
        *_SCATTER_REDUCTIONS,
    ],
    "ScatterND": _SCATTER_REDUCTIONS,
    "Slice": [
        _declare_attribute_to_input(10, "starts", 1),
        _declare_attribute_to_input(10, "ends", 2),
        _declare_attribute_to_input(10, "axes", 3),
        Change(10, None, _downgrade_slice_steps),
        Change(11, None, _downgrade_slice_axes),
    ],
    "Split": [
        _NEGATIVE_AXES,
        _declare_attribute_to_input(13, "split", 1),
        Change(18, _upgrade_split, _downgrade_split),
    ],
    "TopK": [_declare_attribute_to_input(10, "k", 1, is_scalar=True), _NEGATIVE_AXES],
}
SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}


@cache
def get_changes_after(op: str, opset: int) -> tuple[Change, ...]:
    return tuple(change for change in _CHANGES.get(SUCCESSORS.get(op, op), ()) if change.opset > opset)
