"""Install several releases of ONNX Runtime, optimise for each one, and run the results there.

    python -m benchmarks.releases DIRECTORY

The models are the corpus, and the `matches` examples of the default rules. A result fails if it does not run although
`optimize` reported no error, or if it differs from its original on the same release. An original that the release
cannot run is run on the installed one. Releases before 1.24 need `python3.11` on PATH; uv installs them all.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
from packaging.version import Version

import onnxgraft
from benchmarks import corpus
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN
from onnxgraft.errors import GraftError
from onnxgraft.model.io.read import read_model
from onnxgraft.performance.timing import choose_inputs
from onnxgraft.runtimes import ORT_CPU, open_session
from onnxgraft.validators.default_dims import get_default_dims

RELEASES = ["1.16.3", "1.23.2", version("onnxruntime")]
RUNNER_PATH = Path(__file__).parent / "harness" / "release_runner.py"
EXAMPLE_HEADER = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> example '  # the oldest release loads it
TOLERANCE, HALF_TOLERANCE = 1e-3, 2e-2  # of the relative L2 error
NOISE_FACTOR = 3  # times the difference between two runs of an original that is random or amplifies rounding


def install_release(release, directory):
    """Return the interpreter of an environment in `directory` that has `release`."""
    if release == version("onnxruntime"):
        return sys.executable
    environment = directory / f"onnxruntime-{release}"
    is_old = Version(release) < Version("1.24")
    if not (interpreter := shutil.which("python3.11") if is_old else sys.executable):
        sys.exit(f"ONNX Runtime {release} needs python3.11 on PATH")
    subprocess.run(["uv", "venv", "--quiet", "--allow-existing", "--python", interpreter, environment], check=True)
    packages = [f"onnxruntime=={release}", "numpy<2" if is_old else "numpy"]
    subprocess.run(["uv", "pip", "install", "--quiet", "--python", environment, *packages], check=True)
    return environment / "bin" / "python"


class ReleaseRunner:
    """A process with one release. It is restarted after a crash."""

    def __init__(self, interpreter, output_path):
        self._command, self._output_path, self._process = [interpreter, "-I", RUNNER_PATH], output_path, None

    def run_model(self, model_path, feeds_path, is_optimized=True):
        """Return the list of outputs, or the error as a string."""
        if not self._process or self._process.poll() is not None:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        fields = model_path, feeds_path, self._output_path, int(is_optimized)
        print(*fields, sep="\t", file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            return f"crashed with status {self._process.wait()}"
        return line.strip() or list(np.load(self._output_path, allow_pickle=True).values())

    def close(self):
        if self._process:
            self._process.communicate()


def measure_error(expected, actual):
    """Return the largest relative L2 error of an output, as a multiple of the tolerance for its dtype."""
    errors = [0.0]
    for reference, output in zip(expected, actual, strict=True):
        if reference.shape != output.shape or reference.dtype.kind != "f":
            errors.append(0 if np.array_equal(reference, output) else np.inf)
        else:
            tolerance = HALF_TOLERANCE if reference.dtype == np.float16 else TOLERANCE
            reference, output = (np.clip(np.nan_to_num(np.float64(x), nan=1e9), -1e9, 1e9) for x in (reference, output))
            errors.append(np.linalg.norm(output - reference) / max(np.linalg.norm(reference), 1e-3) / tolerance)
    return max(errors)


def iter_examples(catalogue, directory):
    """Yield the name, model path and feeds path of each example that is a plain model with plain inputs."""
    model_path, feeds_path = directory / "example.onnx", directory / "example.npz"
    capabilities = (capability for capability in catalogue.capabilities.values() if capability.default)
    for rule in (rule for capability in capabilities for rule in capability.rules):
        for text in (example.text for example in rule.examples if example.matches):
            if f"{INTERNAL_DOMAIN}." not in text:
                header = "" if text.lstrip().startswith("<") else EXAMPLE_HEADER
                onnx.save(onnx.parser.parse_model(header + text), model_path)
                try:
                    model = read_model(model_path)
                    dims = dict.fromkeys(get_default_dims(model), 3)
                    feeds = choose_inputs(model, open_session(ORT_CPU, model_path, threads=1), None, dims).feeds
                except GraftError:  # it needs a later opset than the header's, or particular inputs
                    continue
                np.savez(feeds_path, **feeds)
                yield rule.name, model_path, feeds_path


def measure_noise(runner, model_path, feeds_path, expected):
    """Return how much the original's outputs differ from `expected` without the runtime's optimisations."""
    outputs = runner.run_model(model_path, feeds_path, is_optimized=False)
    return 0 if isinstance(outputs, str) else measure_error(expected, outputs)


def check_result(release, runners, model_path, feeds_path, catalogue):
    """Return the status of the result for `release`, and the details of a failure."""
    runner = reference_runner = runners[release]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "result.onnx")
        result = onnxgraft.optimize(model_path, path, target=f"ort-cpu@{release}", verify=False, rules=catalogue)
        actual = runner.run_model(path, feeds_path)
    if isinstance(expected := runner.run_model(model_path, feeds_path), str):
        reference_runner = runners[RELEASES[-1]]
        expected = reference_runner.run_model(model_path, feeds_path)
    if isinstance(actual, str):
        is_reported = reference_runner is not runner and result.exit_code
        return ("reported as unsupported", "") if is_reported else ("FAILED", actual[:300])
    if isinstance(expected, str):
        return "original does not run", ""
    if (error := measure_error(expected, actual)) <= 1:
        return "equal", ""
    if error <= NOISE_FACTOR * measure_noise(reference_runner, model_path, feeds_path, expected):
        return "within the original's noise", ""
    return "FAILED", f"the error is {error:.3g} times the tolerance"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    corpus.add_arguments(parser)
    parser.add_argument("--releases", nargs="+", default=RELEASES, metavar="VERSION")
    parser.add_argument("--only", choices=["corpus", "examples"])
    options = parser.parse_args()
    corpus.build_corpus(options.directory, names := [] if options.only == "examples" else corpus.select_models(options))
    catalogue, counts = onnxgraft.load_rules(), Counter()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        runners = {
            release: ReleaseRunner(install_release(release, options.directory), Path(directory, "outputs.npz"))
            for release in {*options.releases, RELEASES[-1]}
        }
        for runner in runners.values():
            stack.callback(runner.close)
        groups = {
            "examples": () if options.only == "corpus" else iter_examples(catalogue, Path(directory)),
            "corpus": [(name, options.directory / f"{name}.onnx", options.directory / f"{name}.npz") for name in names],
        }
        for group, models in groups.items():
            for name, model_path, feeds_path in models:
                for release in options.releases:
                    status, details = check_result(release, runners, model_path, feeds_path, catalogue)
                    counts[release, group, status] += 1
                    if group == "corpus" or status == "FAILED":
                        print(f"{name} on {release}: {status} {details}", file=sys.stderr, flush=True)
    print("| release | models | status | count |\n| --- | --- | --- | --- |")
    for key, count in sorted(counts.items()):
        print(f"| {' | '.join(key)} | {count} |")
    sys.exit(any(status == "FAILED" for _, _, status in counts))


if __name__ == "__main__":
    main()
