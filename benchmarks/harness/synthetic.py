"""Generated graphs and rules for the scaling measurements."""

import random
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    def __init__(self):
        self.nodes, self.initializers = [], []

    def __call__(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def add_constant(self, value):
        self.initializers.append(numpy_helper.from_array(np.float32(value), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_external(self, array, file):
        tensor = onnx.TensorProto(name=f"c{len(self.initializers)}", dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = tensor.EXTERNAL
        for key, value in {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(array.data)
        self.initializers.append(tensor)
        return tensor.name

    def save(self, path, width, output):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", width])
        y = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["batch", width])
        graph = helper.make_graph(self.nodes, path.stem, [x], [y], self.initializers)
        onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
        return path


def make_chain(path, nodes):
    """A chain of blocks. Each rule of ten.graft fires once in each, and two fifths of the nodes match none."""
    op, x = Builder(), "x"
    weight, bias, zero, two = map(op.add_constant, (np.arange(16).reshape(4, 4) / 64, np.arange(4) / 4, 0, 2))
    while len(op.nodes) < nodes:
        x = op("Tanh", op("Relu", op("Relu", op("Add", op("MatMul", x, weight), bias))))
        x = op("Add", op("Sigmoid", op("Abs", op("Neg", x))), op("Neg", x))
        x = op("Tanh", op("Mul", op("Exp", x), op("Exp", op("Sigmoid", x))))
        x = op("Mul", x, op("Reciprocal", op("Softmax", op("Mul", x, bias))))
        x = op("Sub", op("Tanh", op("Pow", x, two)), bias)
        x = op("Div", op("Add", op("Max", x, zero), x), two)
        x = op("Sigmoid", op("Sqrt", op("Mul", x, x)))
        x = op("Softmax", op("Transpose", op("Transpose", op("Softmax", x), perm=[1, 0]), perm=[0, 1]))
        x = op("Tanh", op("Transpose", x, perm=[1, 0]))
    return op.save(path, 4, x)


def make_fan_out(path, nodes):
    """Branches that all consume one value and feed one Sum."""
    op, branches = Builder(), []
    shared = op("Tanh", "x")
    while len(op.nodes) < nodes:
        scaled = op("Mul", shared, op.add_constant(2 + len(branches)))
        branches.append(op("Relu", op("Relu", op("Add", scaled, op("Neg", shared)))))
    return op.save(path, 4, op("Sum", *branches))


def make_concat_of_slices(path, nodes):
    """One Concat of adjacent Slices."""
    op = Builder()
    op.initializers += [numpy_helper.from_array(np.int64([index]), f"i{index}") for index in range(nodes + 1)]
    slices = [op("Slice", "x", f"i{index}", f"i{index + 1}", "i1") for index in range(nodes)]
    return op.save(path, nodes, op("Concat", *slices, axis=1))


def make_concat_chain(path, nodes):
    """Concats that each append the input to the previous one."""
    op, x = Builder(), "x"
    for _ in range(nodes):
        x = op("Concat", x, "x", axis=1)
    return op.save(path, 4, op("Add", "x", op("ReduceMax", x)))


def make_external_model(path, gigabytes, width=4096):
    """Linear layers with external weights. Every other one has a Transpose and a scale to fold into its weight."""
    op, x, generator = Builder(), "x", np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            direct, folded = (op.add_external(generator.random((width, width), np.float32), file) for _ in range(2))
            x = op("Tanh", op("Add", op("MatMul", x, direct), op.add_constant(generator.random(width))))
            x = op("Tanh", op("Mul", op("MatMul", x, op("Transpose", folded)), op.add_constant(1 / width)))
    return op.save(path, width, x)


def write_unmatched_rules(path, count, guards):
    """Write rules of two to seven nodes over the operators of `make_chain`, none of which matches its graph."""
    rng = random.Random(0)

    def draw_pattern(depth, name):
        if not depth:
            return name
        if rng.random() < 0.5:
            op = rng.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Exp", "Abs", "Sqrt"])
            return f"{op}({draw_pattern(depth - 1, name)})"
        operands = rng.sample([draw_pattern(depth - 1, name), draw_pattern(rng.randrange(depth), "_")], 2)
        return f"{rng.choice(['Add', 'Mul', 'Sub', 'Div', 'MatMul'])}({', '.join(operands)})"

    rules = {}
    while len(rules) < count:
        other_operator = f"{rng.choice(['Erf', 'Sin', 'Cos', 'Log', 'Softplus', 'Floor', 'Sign', 'HardSwish'])}(x)"
        other_constant = f"{rng.choice(['Mul', 'Add', 'Div', 'Pow'])}(x, {rng.randrange(3, 99)})"
        part, guard = rng.choice([(other_operator, ""), (other_constant, ""), *[("x", "where rank(x) == 4")] * guards])
        pattern = draw_pattern(rng.randint(2, 3) if guard else rng.randint(1, 2), part)
        rules.setdefault(pattern, f"rule idle_{len(rules)} {{ y = {pattern}  {guard}  y => Cosh(x) }}\n")
    path.write_text("".join(rules.values()))
    return path
