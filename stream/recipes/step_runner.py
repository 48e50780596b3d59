"""Execution of one recipe step, which is skipped if its outputs are up to date."""

import hashlib
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

import stream
from stream.common.file_system import FileLocation, write_files_atomically
from stream.errors import FunnelstreamError
from stream.recipes.parser import RecipeFile, RecipeStep
from stream.recipes.run_report import RecipeFileReport, RecipeStepReport
from stream.transforms.errors import RecipeStepError
from stream.transforms.function_binding import STEP_NOTES, compute_json_digest

# Part of the build digest, so an entry of another version never matches.
_CACHE_FORMAT_VERSION = 1


class _CacheEntry(msgspec.Struct):
    """The record of a step's last successful run."""

    build_digest: str = msgspec.field(name="made_from")
    output_digests: list[str]
    # Empty if the checks were skipped.
    checks_digest: str = msgspec.field(name="checked_by")
    inputs: list[RecipeFileReport]
    outputs: list[RecipeFileReport]
    notes: list[str]


@dataclass(frozen=True)
class StepRunner:
    cache_directory: Path
    runs_transforms: bool
    runs_checks: bool
    is_forced: bool

    def run_step(self, step: RecipeStep, report: RecipeStepReport) -> None:
        """Run `step` and record the outcome in `report`. A `FunnelstreamError` is recorded, not raised."""
        start_s = time.perf_counter()
        STEP_NOTES.set(report.notes)
        try:
            if self.runs_transforms:
                self._update_outputs(step, report)
            else:
                self._check_existing_outputs(step, report)
                report.status = "checked"
        except FunnelstreamError as error:
            report.status, report.error = "failed", str(error)
        report.seconds = round(time.perf_counter() - start_s, 3)

    def _update_outputs(self, step: RecipeStep, report: RecipeStepReport) -> None:
        cache_key = compute_json_digest([file.location.url for file in step.outputs])
        cache_location = FileLocation.resolve(f"{cache_key}.json", str(self.cache_directory))
        # The inputs are hashed before they are read, so a concurrent change invalidates the entry.
        build_digest = _compute_build_digest(step)
        checks_digest = compute_json_digest(
            [[check.function.identity, check.severity, check.is_shared] for check in step.checks]
        )
        cached = None if self.is_forced else _find_valid_cache_entry(cache_location, step, build_digest)
        if cached is None:
            output_digests = self._build_outputs(step, report)
        else:
            report.inputs, report.notes, output_digests = cached.inputs, cached.notes, cached.output_digests
            if not self.runs_checks:
                report.outputs = [RecipeFileReport(output.file, output.rows) for output in cached.outputs]
            elif cached.checks_digest == checks_digest:
                report.outputs = cached.outputs
            else:
                self._check_existing_outputs(step, report)
        entry = _CacheEntry(
            build_digest=build_digest,
            output_digests=output_digests,
            checks_digest=checks_digest if self.runs_checks else "",
            inputs=report.inputs,
            outputs=report.outputs,
            notes=report.notes,
        )
        write_files_atomically({cache_location: msgspec.json.encode(entry)})
        report.status = "ran" if cached is None else "unchanged"

    def _build_outputs(self, step: RecipeStep, report: RecipeStepReport) -> list[str]:
        """Run the transform and the checks, write the outputs if no check failed, and return their digests."""
        inputs = [file.decode_content(file.location.read_bytes()) for file in step.inputs]
        for file_report, value in zip(report.inputs, inputs, strict=True):
            file_report.rows = _get_row_count(value)
        outputs = step.arity.call_transform(step.transform, inputs, len(step.outputs))
        contents = {}
        for file, file_report, output in zip(step.outputs, report.outputs, outputs, strict=True):
            _validate_output_type(step, file, output)
            content = contents[file.location] = file.encode_output(output)
            # Checks must see what later steps and `--checks-only` read. CSV, for example, loses types.
            needs_decoding = self.runs_checks and step.checks and file.reader
            self._check_output(step, file_report, file.decode_content(content) if needs_decoding else output)
        _raise_if_checks_failed(report)
        write_files_atomically(contents)
        return [hashlib.sha256(content).hexdigest() for content in contents.values()]

    def _check_existing_outputs(self, step: RecipeStep, report: RecipeStepReport) -> None:
        for file, file_report in zip(step.outputs, report.outputs, strict=True):
            if not file.location.exists():
                raise RecipeStepError(f"there is no {file.location.name} to check; run the step first")
            self._check_output(step, file_report, file.decode_content(file.location.read_bytes()))
        _raise_if_checks_failed(report)

    def _check_output(self, step: RecipeStep, file_report: RecipeFileReport, output: Any) -> None:
        file_report.rows = _get_row_count(output)
        if self.runs_checks and isinstance(output, pl.DataFrame):
            file_report.checks = [check.evaluate_frame(output) for check in step.checks]


def _get_row_count(value: object) -> int | None:
    return value.height if isinstance(value, pl.DataFrame) else None


@cache
def _compute_package_digest() -> str:
    """Return a hash of the Polars version and this package's source, any of which a built-in may depend on."""
    paths = sorted(Path(stream.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join([pl.__version__.encode(), *map(Path.read_bytes, paths)])).hexdigest()


def _compute_build_digest(step: RecipeStep) -> str:
    """Return a hash of everything that determines the outputs of `step`: inputs, code and arguments."""
    functions = [
        step.transform,
        *(file.reader for file in step.inputs),
        *(file.writer for file in step.outputs),
    ]
    inputs = [(file.location.name, file.location.compute_digest()) for file in step.inputs]
    code = [_compute_package_digest(), *(function.identity for function in functions if function)]
    return compute_json_digest([_CACHE_FORMAT_VERSION, step.arity.type, inputs, code])


def _find_valid_cache_entry(
    location: FileLocation, step: RecipeStep, build_digest: str
) -> _CacheEntry | None:
    """Return the entry at `location` if it matches `build_digest` and the existing outputs of `step`."""
    try:
        entry = msgspec.json.decode(location.read_bytes(), type=_CacheEntry)
    except FunnelstreamError, msgspec.DecodeError:
        return None
    if entry.build_digest != build_digest:
        return None
    output_digests = [file.location.compute_digest() for file in step.outputs if file.location.exists()]
    return entry if entry.output_digests == output_digests else None


def _validate_output_type(step: RecipeStep, file: RecipeFile, output: object) -> None:
    if file.writer is None or file.writer.user_modules:
        return
    is_text = file.writer.name == "text"
    if not isinstance(output, str if is_text else pl.DataFrame):
        type_name = f"{type(output).__module__.partition('.')[0]}.{type(output).__name__}"
        raise RecipeStepError(
            f"{step.transform.name} returned a {type_name.removeprefix('builtins.')}, "
            f"but {file.location.name} needs {'a string' if is_text else 'a Polars frame'}"
        )


def _raise_if_checks_failed(report: RecipeStepReport) -> None:
    if failures := report.format_check_messages("failed"):
        raise RecipeStepError("; ".join(failures))
