"""A node that the runtime cannot load does not disable the verification of the others."""

import numpy as np
import pytest

from onnxgraft.equivalence.verify import verify_files

XY = "(float[N,8] x) => (float[] y)"
CHAIN = "a = Relu(x) b = Relu(a) c = acme.Thing(b) d = Abs(c) e = Abs(d) y = Add(e, x)"
BRANCH = "<then_branch = t () => (float[] u) {u = acme.Thing(b)}, else_branch = f () => (float[] v) {v = Neg(b)}>"
UNSUPPORTED_NODES = {
    "custom operator": "c = acme.Thing(b)",
    "several outputs": "unused, c = acme.Thing<mode=1>(b, x)",
    "no inputs": "s = acme.Source() t = ReduceSum<keepdims=0>(s) c = Add(b, t)",
    "two in a row": "s = acme.Thing(b) c = acme.Thing(s)",
    "missing kernel": "s = Cast<to=11>(b) t = Hardmax(s) c = Cast<to=1>(t)",
    "in a subgraph": f"yes = Constant<value=bool {{1}}>() c = If(yes) {BRANCH}",
}


@pytest.mark.parametrize("nodes", UNSUPPORTED_NODES.values(), ids=UNSUPPORTED_NODES)
def test_rewrites_before_and_after_are_checked(verify_bodies, nodes):
    original = CHAIN.replace("c = acme.Thing(b)", nodes)
    correct = original.replace("Relu(a)", "Relu(x)").replace("Abs(d)", "Abs(c)")
    verification = verify_bodies(XY, original, correct)
    assert verification.status == "unverified"
    assert "were checked and agree" in verification.reason
    for old, new in ("Relu(a)", "Abs(x)"), ("Abs(d)", "Relu(c)"):
        assert verify_bodies(XY, original, original.replace(old, new)).status == "failed"


def test_reason_says_what_was_checked(verify_bodies):
    verification = verify_bodies(XY, CHAIN, CHAIN)
    assert verification.reason.startswith(
        "5 of the original's 6 nodes were checked and agree; not checked: acme.Thing, because"
    )
    assert verification.exit_code == 3


@pytest.mark.parametrize(
    ("original", "result", "status"),
    [
        ("a = Relu(x) y = acme.Thing(a)", "y = acme.Thing(x)", "failed"),
        ("a = acme.Thing(x) y = Relu(a)", "y = acme.Thing(x)", "failed"),
        ("a = Relu(x) b = acme.Thing(a) y = Relu(b)", "a = Relu(x) y = acme.Thing(a)", "failed"),
        ("a = Neg(x) y = acme.Thing(a, x)", "a = Neg(x) y = acme.Thing(x, a)", "failed"),
        ("a = Identity(x) b = acme.Thing(a) y = Identity(b)", "y = acme.Thing(x)", "unverified"),
        ("a = acme.Thing(x) b = acme.Thing(x) y = Add(a, b)", "a = acme.Thing(x) y = Add(a, a)", "unverified"),
        ("a = Neg(x) y = acme.Thing<sign=1>(a)", "y = acme.Thing<sign=-1>(x)", "unverified"),
    ],
)
def test_values_next_to_a_custom_node_may_be_renamed(verify_bodies, original, result, status):
    assert verify_bodies(XY, original, result).status == status


@pytest.mark.parametrize(
    ("declaration", "downstream_status"), [("<float[N,3] c>", "failed"), ("<float[N,7] c>", "unverified")]
)
def test_declared_shape_is_used_where_downstream_nodes_accept_it(save_model, declaration, downstream_status):
    text = f"g {XY} {declaration} {{ b = Relu(x) c = acme.Thing(b) d = MatMul(c, w) y = Abs(d) }}"

    def verify_edit(old, new):
        paths = (save_model(source, w=np.eye(3, dtype=np.float32)) for source in (text, text.replace(old, new)))
        return verify_files(*paths)

    verification = verify_edit("Abs", "Relu")
    assert verification.status == downstream_status
    assert ("all nodes downstream" in verification.reason) == (downstream_status == "unverified")
    assert verify_edit("Relu", "Abs").status == "failed"


def test_user_inputs_are_used(verify_bodies):
    result = CHAIN.replace("Relu(x)", "Abs(x)")
    assert verify_bodies(XY, CHAIN, result, inputs={"x": np.ones((1, 8))}).status == "unverified"
    assert verify_bodies(XY, CHAIN, result, inputs={"x": -np.ones((1, 8))}).status == "failed"


def test_target_operator_in_the_result_does_not_hide_a_defect(verify_bodies):
    original = "a = Tanh(x) b = Neg(a) y = Abs(b)"
    assert verify_bodies(XY, original, "b = acme.NegTanh(x) y = Abs(b)", foreign_ok=True).status == "unverified"
    assert verify_bodies(XY, original, "b = acme.NegTanh(x) y = Relu(b)", foreign_ok=True).status == "failed"
