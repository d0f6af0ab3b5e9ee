"""Verifies a rewritten model against the input model, and writes it only if it does not fail."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxgraft.equivalence.tolerance import LossyBound
from onnxgraft.equivalence.verification import Verification
from onnxgraft.equivalence.verify import Baseline
from onnxgraft.model.io.temporary import open_as_file
from onnxgraft.model.io.write import stage_model
from onnxgraft.pipeline.custom_bodies import RunnableModel, add_body_note, open_runnable
from onnxgraft.pipeline.job import InputModel
from onnxgraft.pipeline.lossy import verify_in_steps
from onnxgraft.pipeline.rewriting import RewriteResult
from onnxgraft.runtimes import ORT_CPU, Backend, RunError, StartError, Worker
from onnxgraft.validators.finding import Finding


@contextmanager
def open_verifier(model: InputModel, output: Path | None) -> Iterator[Verifier]:
    """Yield a verifier that writes to any `output`. It starts running `model` at once, in a child process."""
    with (
        TemporaryDirectory(prefix="onnxgraft-") as directory,
        open_as_file(model.job.source) as original_path,
        ExitStack() as exit_stack,
    ):
        yield Verifier(model, original_path, output, Path(directory), exit_stack)


class Verifier:
    """Checks results on ONNX Runtime's CPU provider, and on the target's backend if that is installed too."""

    def __init__(
        self, model: InputModel, original_path: Path, output: Path | None, directory: Path, exit_stack: ExitStack
    ) -> None:
        self._model, self._job, self._exit_stack = model, model.job, exit_stack
        self._has_output, self._result_path = output is not None, output or directory / "model.onnx"
        self._backend = self._job.target.get_backend(for_verification=True) if self._job.target.backend else None
        self._original = self._open_runnable(original_path, exit_stack)
        self._cpu_baseline = exit_stack.enter_context(self._create_baseline(self._original.path, ORT_CPU)).start()
        self.device_verification: Verification | None = None  # the latest on the target's backend

    def verify_and_write(self, rewritten: RewriteResult) -> Verification:
        """Verify `rewritten` as a staged file, which replaces the output unless the status is "failed"."""
        return self._verify(rewritten, should_commit=self._has_output)

    def is_failing(self, rewritten: RewriteResult) -> bool:
        return self._verify(rewritten, should_commit=False).status == "failed"

    def downgrade_disproved_findings(self, rewritten: RewriteResult, verification: Verification) -> RewriteResult:
        """Turn missing-kernel errors into warnings if `rewritten` ran on the target: a profile only approximates it."""
        target_verification = verification if self._backend == ORT_CPU else self.device_verification
        release = ".".join((self._job.target.version or "").split(".")[:2])
        if not (
            target_verification
            and target_verification.status == "verified"
            and f" {release}" in target_verification.backend
        ):
            return rewritten

        def downgrade_finding(finding: Finding) -> Finding:
            if finding.blocks and self._job.catalogue.validators[finding.validator].limit == "operators":
                return replace(finding, severity="warning", advice="so the profile says, but the result did run there")
            return finding

        return replace(rewritten, findings=list(map(downgrade_finding, rewritten.findings)))

    def _open_runnable(self, path: Path, stack: ExitStack) -> RunnableModel:
        job = self._job
        return stack.enter_context(open_runnable(path, job.rule_set.internal_operators, job.options.trust_shapes))

    def _create_baseline(self, path: Path, backend: Backend) -> Baseline:
        options = self._job.options
        return Baseline(
            path,
            backend=backend,
            inputs=options.inputs,
            atol=options.atol,
            rtol=options.rtol,
            dims=self._model.static_dims,
            verify_dims=options.verify_dims,
            trust_shapes=options.trust_shapes,
            interface_changes=[
                entry.capability.engine_pass
                for entry in self._job.select_capabilities().enabled
                if entry.capability.changes_interface and entry.capability.engine_pass
            ],
        )

    @cached_property
    def _device_backend(self) -> Backend | None:
        """The target's backend; None if that is the CPU provider or does not run here."""
        if self._backend is None or self._backend == ORT_CPU:
            return None
        from onnxgraft.probing.prober import PROBE_TIMEOUT_SECONDS, get_runtime_info

        try:
            with Worker(PROBE_TIMEOUT_SECONDS) as worker:
                get_runtime_info(worker, self._backend)
        except StartError as error:
            self.device_verification = Verification("unverified", str(error))
            return None
        except RunError:
            return None
        return self._backend

    @cached_property
    def _device_baseline(self) -> Baseline | None:
        """The baseline on the target's backend, if that computes in the model's own precision."""
        if self._job.target.precision or not self._device_backend:
            return None
        return self._exit_stack.enter_context(self._create_baseline(self._original.path, self._device_backend))

    def _verify(self, rewritten: RewriteResult, should_commit: bool) -> Verification:
        self._job.report_progress("writing")
        with stage_model(rewritten.model, self._result_path) as staged:
            verification = verify_in_steps(self._model, rewritten, staged.path, self._check_step)
            if verification.status != "failed" and self._job.target.precision and self._device_backend:
                self.device_verification = self._check_in_16_bits(
                    rewritten, staged.path, self._device_backend, verification
                )
                verification = self._combine_results(verification, self.device_verification)
            if should_commit and verification.status != "failed":
                staged.commit()
        return verification

    def _check_in_16_bits(
        self, rewritten: RewriteResult, path: Path, backend: Backend, cpu_result: Verification
    ) -> Verification:
        """Run `rewritten`, written to `path`, on `backend`. A lossy result is compared with its own CPU outputs."""
        validators, timeout_seconds = self._job.catalogue.validators, self._job.options.device_timeout
        if any(
            finding.blocks and validators[finding.validator].limit == "static-inputs" for finding in rewritten.findings
        ):
            return Verification("unverified", "the device does not run a model with dynamic inputs")
        self._job.report_progress(f"running on {backend} (up to {timeout_seconds:g} s)")
        is_lossy = any(entry.capability.numerics == "lossy" for entry in rewritten.effective)
        with ExitStack() as stack:
            runnable = self._open_runnable(path, stack)
            result_baseline = stack.enter_context(self._create_baseline(runnable.path, ORT_CPU)) if is_lossy else None
            verification = self._cpu_baseline.check_on_device(path, backend, timeout_seconds, result_baseline)
        if verification.status == "failed" and not verification.errors and runnable.needs_kernels:
            return replace(verification, status="unverified")  # they may be installed only where the model is deployed
        if verification.status == "failed" and verification.errors and cpu_result.method == "pieces":
            reason = f"{verification.reason}; rounding alone changes this model's output"
            return replace(verification, status="unverified", reason=reason)
        return verification

    def _check_step(self, reference: Path | None, result: Path, bound: LossyBound | None) -> Verification:
        """Check `result` within `bound` against `reference`, or against the original if that is None."""

        def check_against(baseline: Baseline, path: Path, foreign_ok: bool) -> Verification:
            with ExitStack() as stack:
                if reference:
                    reference_path = self._open_runnable(reference, stack).path
                    baseline = stack.enter_context(self._create_baseline(reference_path, baseline.backend))
                return baseline.check(path, foreign_ok=foreign_ok, bound=bound, progress=self._job.report_progress)

        with ExitStack() as stack:
            runnable = self._open_runnable(result, stack)
            # For another backend, the result may use operators that the CPU provider lacks.
            foreign_ok = self._backend != ORT_CPU or bool(runnable.bare_ops)
            cpu_result = add_body_note(
                check_against(self._cpu_baseline, runnable.path, foreign_ok), self._original, runnable
            )
        if cpu_result.status == "failed" or not self._device_baseline:
            return cpu_result
        self.device_verification = check_against(self._device_baseline, result, runnable.needs_kernels)
        return self._combine_results(cpu_result, self.device_verification)

    def _combine_results(self, cpu_result: Verification, device_result: Verification) -> Verification:
        """A failure in `device_result` overrides `cpu_result`, and so does a success if the CPU could not decide."""
        if device_result.status == "failed":
            return replace(device_result, reason=f"on {self._backend}, {device_result.reason}")
        is_decided_by_device = cpu_result.status == "unverified" and device_result.status == "verified"
        return device_result if is_decided_by_device else cpu_result
