"""A step's `type`: how its inputs are passed to its transform, and how many outputs it returns.

A type code gives the number of inputs and of outputs, with M for many. With many of both, MfM calls the
transform once per input, and MbM calls it once with all of them.
"""

import re
from dataclasses import dataclass
from typing import Any

from stream.config.yaml_loader import YamlNode
from stream.transforms.errors import RecipeStepError
from stream.transforms.function_binding import BoundFunction, get_signature

STEP_TYPES = ("0f1", "0fM", "1f1", "1fM", "Mf1", "MfM", "MbM")
_COLLECTION_ANNOTATION_PATTERN = re.compile(r"\b(list|tuple|sequence|iterable|iterator)\b", re.IGNORECASE)


@dataclass(frozen=True)
class StepArity:
    type: str
    # Whether the transform takes its inputs as one list instead of as positional arguments.
    takes_list: bool

    def call_transform(self, transform: BoundFunction, inputs: list[Any], output_count: int) -> list[Any]:
        """Return the outputs of `transform`. Raise `RecipeStepError` unless there are `output_count`."""
        input_groups = [[value] for value in inputs] if self.type == "MfM" else [inputs]
        expected_count = output_count // len(input_groups)
        outputs = []
        for group in input_groups:
            result = transform(group) if self.takes_list else transform(*group)
            group_outputs = result if isinstance(result, list) else [result]
            if len(group_outputs) != expected_count:
                raise RecipeStepError(
                    f"{transform.name} returned {len(group_outputs)} output(s), but `out` and the type "
                    f"{self.type} require {expected_count}"
                )
            outputs += group_outputs
        return outputs


def infer_step_arity(
    step_node: YamlNode,
    type_node: YamlNode | None,
    transform: BoundFunction,
    input_count: int,
    output_count: int,
) -> StepArity:
    """Return the arity that `type_node` declares, or else the one that fits the counts and the signature.

    Raise `RecipeError` if `transform` cannot be called that way.
    """
    parameters = transform.input_parameters
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    is_variadic = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    is_unary = len(required) == 1 and not is_variadic
    input_annotation = str(required[0].annotation) if is_unary else ""
    expects_list = bool(_COLLECTION_ANNOTATION_PATTERN.search(input_annotation))

    if input_count < 2 or output_count < 2:
        valid_types = [f"{'01M'[min(input_count, 2)]}f{'1M'[output_count > 1]}"]
    elif input_count != output_count or expects_list:
        valid_types = ["MbM"]
    else:
        valid_types = ["MfM", "MbM"] if is_unary else ["MbM", "MfM"]
    step_type = type_node.get_text("`type`") if type_node else valid_types[0]
    if type_node and step_type not in STEP_TYPES:
        raise type_node.create_error(f"there is no type {step_type!r}; choose from: {', '.join(STEP_TYPES)}")
    if type_node and step_type not in valid_types:
        raise type_node.create_error(
            f"the type is {step_type}, but {transform.name} with {input_count} input(s) and {output_count} "
            f"output(s) is {' or '.join(valid_types)}"
        )

    needs_list = (
        step_type in ("Mf1", "MbM")
        and is_unary
        and not _is_frame_annotation(input_annotation)
        and len(parameters) < input_count
    )
    takes_list = input_count > 0 and (expects_list or needs_list)
    if arity_error := transform.find_arity_error(1 if takes_list or step_type == "MfM" else input_count):
        raise (type_node or step_node).create_error(arity_error)
    returns_frame = _is_frame_annotation(str(get_signature(transform.function).return_annotation))
    declared_count = transform.output_count or (1 if returns_frame else None)
    if declared_count not in (None, 1 if step_type == "MfM" else output_count):
        raise step_node.create_error(
            f"{transform.name} returns {declared_count} output(s), but `out` names {output_count}"
        )
    return StepArity(step_type, takes_list)


def _is_frame_annotation(annotation: str) -> bool:
    return "Frame" in annotation and not _COLLECTION_ANNOTATION_PATTERN.search(annotation)
