"""Loads the files that users write for Seatrial, with a file and a line on every mistake."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError
from pydantic.alias_generators import to_camel

from seatrial.model.document import Document
from seatrial.model.errors import InputError
from seatrial.model.paths import FieldPath, format_path, has
from seatrial.model.reading import parse, read_file


class Strict(BaseModel):
    """In every part of such a file, keys are camelCase, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, alias_generator=to_camel)


Model = TypeVar("Model", bound=BaseModel)
Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def load(path: Path, model: type[Model]) -> tuple[Model, Document]:
    """Returns the file's one document as `model`, and the document itself, which knows the lines."""
    return load_text(read_file(path), str(path), model)


def load_text(text: str, name: str, model: type[Model]) -> tuple[Model, Document]:
    documents = list(parse(text, name))
    if len(documents) != 1:
        line = documents[1].origin.start.line if documents else None
        raise InputError(name, line, f"expected one document, found {len(documents)}")
    return validate(documents[0], model), documents[0]


def validate(document: Document, model: type[Model]) -> Model:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        problems = error.errors(include_input=False)
        # A misspelt key is also a missing one, and the spelling is the cause.
        first = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
        path = _written_path(document.data, first)
        raise document.origin.locate(path).error(_describe(first, path, problems)) from None


def _written_path(data: Any, problem: Mapping[str, Any]) -> FieldPath:
    """pydantic's locations also name the members of unions, which are not in the file."""
    path: FieldPath = ()
    for step in problem["loc"]:
        if has(data, (*path, step)):
            path = (*path, step)
    return path


def _describe(problem: Mapping[str, Any], path: FieldPath, problems: Sequence[Mapping[str, Any]]) -> str:
    if problem["type"] == "extra_forbidden":
        missing = [str(other["loc"][-1]) for other in problems if other["type"] == "missing"]
        close = difflib.get_close_matches(str(problem["loc"][-1]), missing, n=1)
        return f"unknown key {format_path(path)}" + (f"; did you mean {close[0]}?" if close else "")
    if problem["type"] == "missing":
        return f"{format_path((*path, problem['loc'][-1]))} is missing"
    cause = "expected a mapping" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "string_type":
        cause = "expected text; quote a value that looks like a number, or like true or false"
    return f"{format_path(path)}: {cause}" if path else cause
