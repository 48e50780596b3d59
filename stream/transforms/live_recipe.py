"""Live recipes: row-wise transforms and checks that run on every batch of events, from topics or files.

Rules store only a digest of the transforms. Their code always comes from this process's `live_recipe` setting,
so nothing that is read from a catalog or a topic is ever executed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from stream.config.rules import LiveSteps, Rules
from stream.config.settings import Settings
from stream.config.yaml_loader import YamlNode
from stream.errors import FunnelstreamError, format_suggestion
from stream.events.models import MODELS
from stream.events.transform_decoder import ROW_INDEX_COLUMN, build_event_schema
from stream.transforms.checks import DataCheck
from stream.transforms.errors import RecipeStepError
from stream.transforms.function_binding import BoundFunction, compute_json_digest
from stream.transforms.recipe_sections import RecipeSections, StepDefinition, get_description
from stream.transforms.table_transforms import ROW_WISE_TRANSFORMS

MAX_LIVE_STEPS = 32
MAX_READ_PROPERTIES = 16
# Keeps a worker's check report within the record size limit.
MAX_LIVE_CHECKS = 256

# If a step changed these, erasure could not find the raw records in the topics and the archive, and
# deduplication could not recognize them.
_ID_COLUMNS = ("event_id", "user_id", "anonymous_id")
_IDENTITY_ERROR = f"a transform may not add rows, nor change {', '.join(_ID_COLUMNS)} or {ROW_INDEX_COLUMN}"
_EVENT_TYPES_BY_TOPIC = {
    topic: tuple(event_type for event_type, model in MODELS.items() if model.topic == topic)
    for topic in (model.topic for model in MODELS.values())
}
_PROBE_ROW_COUNT = 12

# Rejection reasons by the value of `ROW_INDEX_COLUMN`.
type RowErrors = dict[int, str]


@dataclass(frozen=True)
class LiveStep:
    name: str
    node: YamlNode
    description: str
    event_types: tuple[str, ...]
    reads: tuple[str, ...]
    transform: BoundFunction | None
    checks: tuple[DataCheck, ...]

    def apply_to_batch(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, RowErrors]:
        """Return the transformed rows of `frame`, and the errors of the rows that failed.

        A failing batch is bisected, so that the result for an event does not depend on the others.
        """
        try:
            return self.transform_frame(frame), {}
        except FunnelstreamError as error:
            if frame.height == 1:
                reason = f"the live step {self.name!r} failed: {error}"
                return frame.clear(), {frame[ROW_INDEX_COLUMN].item(): reason}
        middle = frame.height // 2
        left_rows, left_errors = self.apply_to_batch(frame[:middle])
        right_rows, right_errors = self.apply_to_batch(frame[middle:])
        return pl.concat([left_rows, right_rows]), left_errors | right_errors

    def transform_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the transform's output in the schema and order of `frame`, or raise if it is invalid."""
        if self.transform is None:
            return frame
        output = self.transform(frame.clone())
        if not isinstance(output, pl.DataFrame):
            raise RecipeStepError(f"a transform must return a Polars frame, not a {type(output).__name__}")
        if dropped_columns := [name for name in frame.columns if name not in output.columns]:
            raise RecipeStepError(
                f"a transform must keep every column, but dropped {', '.join(dropped_columns)}"
            )
        try:
            output = output.select(frame.columns).cast(frame.schema).sort(ROW_INDEX_COLUMN)
        except pl.exceptions.PolarsError as error:
            raise RecipeStepError(
                f"the transform changed a column's type: {str(error).splitlines()[0]}"
            ) from None
        expected_ids = _select_matching_rows(frame.select(ROW_INDEX_COLUMN, *_ID_COLUMNS), output)
        if not output.select(ROW_INDEX_COLUMN, *_ID_COLUMNS).equals(expected_ids):
            raise RecipeStepError(_IDENTITY_ERROR)
        return output

    def is_row_wise(self, frame: pl.DataFrame, batch_output: pl.DataFrame) -> bool:
        """Return whether sampled rows of `frame`, transformed one at a time, match `batch_output`.

        False is conclusive; True is not.
        """
        sample = frame.gather_every(-(-frame.height // _PROBE_ROW_COUNT))
        single_row_outputs = pl.concat(self.apply_to_batch(row)[0] for row in sample.iter_slices(1))
        return single_row_outputs.equals(_select_matching_rows(batch_output, sample))


def _select_matching_rows(frame: pl.DataFrame, reference: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col(ROW_INDEX_COLUMN).is_in(reference[ROW_INDEX_COLUMN].implode()))


# Called with a step, its input, its output and its errors.
type StepObserver = Callable[[LiveStep, pl.DataFrame, pl.DataFrame, RowErrors], None]


@dataclass(frozen=True)
class LiveRecipe:
    steps: tuple[LiveStep, ...]

    @property
    def live_steps(self) -> LiveSteps | None:
        """The identity of the transforms, or None without any. It ignores checks, names, descriptions and paths."""
        calls = [(step.transform.identity, step.event_types) for step in self.steps if step.transform]
        reads = sorted({name for step in self.steps for name in step.reads})
        return LiveSteps(digest=compute_json_digest(calls), reads=tuple(reads)) if calls else None

    def __call__(
        self, frame: pl.DataFrame, on_step: StepObserver | None = None
    ) -> tuple[pl.DataFrame, RowErrors]:
        """Return the rows of `frame` that remain after all steps, and the errors of the rejected rows."""
        errors: RowErrors = {}
        for step in self.steps:
            is_step_input = frame["type"].is_in(step.event_types).fill_null(False)
            if is_step_input.any() and (step.transform or on_step):
                step_input = frame.filter(is_step_input)
                step_output, step_errors = step.apply_to_batch(step_input)
                if on_step:
                    on_step(step, step_input, step_output, step_errors)
                frame = frame.filter(~is_step_input).merge_sorted(step_output, ROW_INDEX_COLUMN)
                errors |= step_errors
        return frame, errors


def attach_live_recipe(settings: Settings) -> Settings:
    """Load `settings.live_recipe`, executing its user code, and return settings with complete rules.

    The recipe is then available from `Settings.get_live_transform`. `settings` is returned unchanged if it has
    no recipe, or if the recipe is already attached. Raise `RecipeError` if the recipe is invalid.
    """
    if settings.live_recipe is None or not settings.has_unattached_live_recipe:
        return settings
    recipe = load_live_recipe(settings.live_recipe, settings)
    attached_settings = settings.with_live_steps(recipe.live_steps)
    if recipe.live_steps:
        attached_settings.cache_live_transform(recipe.live_steps, recipe)
    return attached_settings


def load_live_recipe(path: Path, rules: Rules) -> LiveRecipe:
    """Return the recipe at `path`, after testing it on synthetic events that have the properties of `rules`.

    Raise `RecipeError` if it is invalid.
    """
    sections = RecipeSections(path, ("local_dir", "transform_files", "check_files"))
    definitions = sections.parse_steps(("description", "transform", "in", "reads", "checks", "type"))
    if len(definitions) > MAX_LIVE_STEPS:
        raise sections.root.create_error(
            f"a live recipe may have at most {MAX_LIVE_STEPS} steps, not {len(definitions)}"
        )
    shared_checks = sections.parse_shared_checks()
    # A recipe with no steps needs an implicit one on which to run its checks.
    definitions = definitions or [StepDefinition("events", sections.root, {})]
    recipe = LiveRecipe(tuple(_parse_step(sections, definition, shared_checks) for definition in definitions))
    if (check_count := sum(len(step.checks) for step in recipe.steps)) > MAX_LIVE_CHECKS:
        raise sections.root.create_error(
            f"a live recipe may run at most {MAX_LIVE_CHECKS} checks per batch, not {check_count}"
        )
    if live_steps := recipe.live_steps:
        if len(live_steps.reads) > MAX_READ_PROPERTIES:
            raise sections.root.create_error(
                f"`reads` may name at most {MAX_READ_PROPERTIES} properties in total, not {len(live_steps.reads)}"
            )
        schema = build_event_schema(rules.model_copy(update={"live_steps": live_steps}))
        probe_events = _generate_probe_events(schema)
        for step in recipe.steps:
            _validate_step(step, probe_events)
    return recipe


def _parse_step(
    sections: RecipeSections, definition: StepDefinition, shared_checks: tuple[DataCheck, ...]
) -> LiveStep:
    name, node, fields = definition
    transform = (
        sections.bind_call(fields, "transform", ROW_WISE_TRANSFORMS) if "transform" in fields else None
    )
    if transform and (arity_error := transform.find_arity_error(1)):
        raise fields["transform"].create_error(arity_error)
    if "type" in fields and fields["type"].value != "1f1":
        raise fields["type"].create_error("a live step has one input and one output, so `type` must be 1f1")
    if "reads" in fields and not transform:
        raise fields["reads"].create_error(
            "`reads` requires a transform; checks see the `reads` of all steps"
        )
    event_types: list[str] = []
    for item in fields["in"].get_items() if "in" in fields else ():
        if (topic := item.get_text("an input")) not in _EVENT_TYPES_BY_TOPIC:
            topics = list(_EVENT_TYPES_BY_TOPIC)
            hint = format_suggestion(topic, topics) or f"; choose from: {', '.join(topics)}"
            raise item.create_error(f"there is no live input {topic!r}{hint}")
        event_types += _EVENT_TYPES_BY_TOPIC[topic]
    read_nodes = fields["reads"].get_items() if "reads" in fields else ()
    reads = tuple(item.get_text("a property") for item in read_nodes)
    checks = shared_checks + sections.parse_step_checks(fields)
    return LiveStep(
        name, node, get_description(fields), tuple(event_types or MODELS), reads, transform, checks
    )


def _generate_probe_events(schema: pl.Schema) -> pl.DataFrame:
    """Return events with duplicates in every column, and with adjacent columns in different orders."""
    row_indices = pl.int_range(_PROBE_ROW_COUNT, eager=True)
    columns = {
        name: ((row_indices + column_index) * 7 % 5 + 1).cast(dtype)
        for column_index, (name, dtype) in enumerate(schema.items())
    }
    return pl.DataFrame(columns | {ROW_INDEX_COLUMN: row_indices})


def _validate_step(step: LiveStep, probe_events: pl.DataFrame) -> None:
    frame = probe_events.with_columns(type=pl.lit(step.event_types[0]))
    try:
        step.transform_frame(frame.clear())
    except FunnelstreamError as error:
        hint = "; a property must be named in `reads`" if "ColumnNotFound" in str(error) else ""
        raise step.node.create_error(
            f"the live step {step.name!r} fails on an empty batch: {error}{hint}"
        ) from None
    if step.transform and (unused_columns := set(step.transform(frame.clear()).columns) - set(frame.columns)):
        raise step.node.create_error(
            f"the live step {step.name!r} creates the unused column {min(unused_columns)!r}; "
            "add it to the setting `by`, or to `reads` if a later step needs it"
        )
    output, errors = step.apply_to_batch(frame)
    # Other errors may be caused by the synthetic values, so they do not invalidate the step.
    for reason in errors.values():
        if reason.endswith(_IDENTITY_ERROR):
            raise step.node.create_error(reason)
    if not step.is_row_wise(frame, output):
        raise step.node.create_error(
            f"the live step {step.name!r} is not row-wise: its output for an event depends on the other "
            "events in the batch, or is nondeterministic"
        )
