"""Compare the placement that `analyze` predicts with the runtime's own, with its optimiser on.

    python -m benchmarks.placement qnn-npu --seed 1 --count 200     random one-operator models
    python -m benchmarks.placement qnn-npu --models model.onnx      partitions and CPU nodes of real models

A one-operator model agrees if both put it wholly on the device, or neither does. A load failure counts as not placed.
"""

import argparse
from collections import Counter
from itertools import islice

import onnx

import onnxgraft
from benchmarks.harness.one_operator_models import iter_models
from onnxgraft.runtimes import RunError, Worker


def find_disagreements(target_name, models, rules):
    """Yield each of `models` that is mispredicted, with the predicted CPU nodes and what the runtime did."""
    backend = rules.get_target(target_name).get_backend()
    with Worker(120) as worker:
        for model in models:
            predicted = onnxgraft.analyze(model, target=target_name, rules=rules, only="fold-constants").placement
            try:
                with worker.open(backend, model.SerializeToString(), optimize=True, threads=1) as session:
                    actual = ", ".join(op for op, _ in session.list_fallbacks())
            except RunError as error:
                actual = f"fails to load: {str(error)[-120:]}"
            if bool(predicted.cpu_nodes) != bool(actual):
                yield model, predicted.cpu_nodes, actual


def compare_random_models(target_name, seed, count, rules):
    errors = Counter()
    for model, predicted, actual in find_disagreements(target_name, islice(iter_models(seed), count), rules):
        errors["false warning" if predicted else "missed fallback"] += 1
        print(" ".join(onnx.printer.to_text(model.graph).split())[:330])
        print(
            f"  predicted on the CPU: {', '.join(map(str, predicted)) or 'none'}; actual: {actual or 'none'}",
            flush=True,
        )
    print(f"{target_name}, seed {seed}: {count - errors.total()} of {count} agree {dict(errors)}")


def compare_real_model(target_name, path, rules):
    predicted = onnxgraft.analyze(path, target=target_name, rules=rules, only="fold-constants").placement
    predicted_ops = Counter(location.op for location in predicted.cpu_nodes)
    print(f"{path}\n  predicted: {predicted.partition_count} partition(s), on the CPU {dict(predicted_ops)}")
    with Worker() as worker, worker.open(rules.get_target(target_name).get_backend(), path, optimize=True) as session:
        unit_count = sum(partition.is_on_device for partition in session.list_partitions())
        actual_ops = Counter(op for op, _ in session.list_fallbacks())
    print(f"  actual: {unit_count} compiled unit(s), on the CPU {dict(actual_ops)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--models", nargs="+", default=(), help="model files with fixed shapes")
    parser.add_argument("--rules", nargs="+", default=(), help="packs, such as the output of `targets probe`")
    arguments = parser.parse_args()
    rules = onnxgraft.load_rules(*arguments.rules)
    for path in arguments.models:
        compare_real_model(arguments.target, path, rules)
    if not arguments.models:
        compare_random_models(arguments.target, arguments.seed, arguments.count, rules)


if __name__ == "__main__":
    main()
