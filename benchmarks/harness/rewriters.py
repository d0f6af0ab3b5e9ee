"""Print the seconds that a rewriter spends between having a graph and its rules, and having the result.

python -m benchmarks.harness.rewriters onnxscript MODEL OUT
python -m benchmarks.harness.rewriters onnxgraft MODEL OUT only|catalogue [RULES.graft ...]
"""

import sys
import time
from pathlib import Path


def run_onnxgraft(source, output, scope, *rules):
    from onnxgraft.model.io.write import write_model
    from onnxgraft.pipeline.job import InputModel, create_job
    from onnxgraft.pipeline.options import Options
    from onnxgraft.pipeline.rewriting import rewrite

    only = [Path(path).stem for path in rules] if scope == "only" else []
    job = create_job(source, Options(target="ort-cpu", rules=rules, only=only))
    selection, model = job.select_capabilities(), InputModel(job)
    start = time.perf_counter()
    result = rewrite(model, selection)
    print(time.perf_counter() - start)
    write_model(result.model, output)


def run_onnxscript(source, output):
    import onnx_ir as ir
    from onnxscript.rewriter.pattern import RewriteRule as Rule
    from onnxscript.rewriter.pattern import RewriteRuleSet

    rules = [
        Rule(lambda op, x: op.Relu(op.Relu(x)), lambda op, x: op.Relu(x)),
        Rule(lambda op, x: op.Abs(op.Neg(x)), lambda op, x: op.Abs(x)),
        Rule(lambda op, a, b: op.Add(a, op.Neg(b)), lambda op, a, b: op.Sub(a, b)),
        Rule(lambda op, a, b: op.Mul(op.Exp(a), op.Exp(b)), lambda op, a, b: op.Exp(op.Add(a, b))),
        Rule(lambda op, a, b: op.Mul(a, op.Reciprocal(b)), lambda op, a, b: op.Div(a, b)),
        Rule(lambda op, x: op.Pow(x, 2), lambda op, x: op.Mul(x, x)),
        Rule(lambda op, x: op.Max(x, 0), lambda op, x: op.Relu(x)),
        Rule(lambda op, x: op.Sqrt(op.Mul(x, x)), lambda op, x: op.Abs(x)),
        # It omits the check of ranks, for which it would have to infer shapes, and the commuted forms.
        Rule(lambda op, a, b, c: op.Add(op.MatMul(a, b), c), lambda op, a, b, c: op.Gemm(a, b, c)),
        Rule(
            lambda op, x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q),
            lambda op, x, p, q: op.Transpose(x, perm=[p.as_ints()[axis] for axis in q.as_ints()]),
        ),
    ]
    model = ir.load(source)
    start = time.perf_counter()
    RewriteRuleSet(rules).apply_to_model(model)
    print(time.perf_counter() - start)
    ir.save(model, output)


if __name__ == "__main__":
    {"onnxgraft": run_onnxgraft, "onnxscript": run_onnxscript}[sys.argv[1]](*sys.argv[2:])
