"""Turns OpenFGA's modelling language into the JSON that its API takes.

OpenFGA's makers publish no parser for Python, and its server reads only JSON. A test holds this one to theirs. It
checks the syntax alone: whether a model makes sense is for the server to say.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from seatrial.model import limits
from seatrial.model.document import Json, Location
from seatrial.model.errors import InputError, LimitError

_TOKEN = re.compile(r"[ \t\f]*(but not\b|[0-9]+\.[0-9]+|[A-Za-z_][\w./-]*|\n|.|$)", re.ASCII)
_NAME = re.compile(r"[A-Za-z_](?:[\w-]*|\w*(?:[./-]\w+)*)", re.ASCII).fullmatch
_KEYWORDS = {"and", "or", "from", "with", "define", "relations", "condition", "in", "true", "false", "null"}
_OPERATORS = {"or": "union", "and": "intersection", "but not": "difference"}
_NESTING = limits.NESTING // 4
_SCALARS = ("bool", "string", "int", "uint", "double", "duration", "timestamp", "ipaddress")
_STRING = (
    r'''"""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|\b[rR]"[^"\n]*"|\b[rR]'[^'\n]*'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*\''''
)
# A condition's expression is CEL, and ends at the first brace that is in no string and no comment.
_EXPRESSION_PART = re.compile(rf"(?P<comment>//[^\n]*)|{_STRING}|[^}}\"']")


class TypeDefinition(NamedTuple):
    data: Json
    is_extension: bool


@dataclass
class ModelFile:
    """A whole model, which has a `schema_version`, or one module of a model."""

    schema_version: str = ""
    module: str = ""
    types: list[TypeDefinition] = field(default_factory=list)
    conditions: Json = field(default_factory=dict)
    # The keys are `type`, `type#relation` and `condition NAME`.
    locations: dict[str, Location] = field(default_factory=dict)


def parse_dsl(text: str, file: str, first_line: int = 1) -> ModelFile:
    return _Parser(text, file, first_line).parse()


class _Parser:
    def __init__(self, text: str, file: str, first_line: int) -> None:
        lines = re.split(r"\r\n?|\n", text)
        self._text = "\n".join("" if line.lstrip().startswith("#") else line.split(" #")[0].rstrip() for line in lines)
        self._file, self._line, self._end, self._token = file, first_line, 0, ""
        self._result = ModelFile()
        self._advance()

    def parse(self) -> ModelFile:
        result = self._result
        self._skip_empty_lines()
        if self._accept("module"):
            result.module = self._name("the module's name")
        else:
            self._expect("model", "`model` or `module` at the start")
            self._end_line()
            self._expect("schema")
            if not self._token[:1].isdigit():
                raise self._unexpected("a version such as 1.1")
            result.schema_version = self._advance()
        self._end_line()
        while self._token in ("type", "extend"):
            self._type()
        while self._token == "condition":
            self._condition()
        if self._token:
            raise self._unexpected("`condition`" if result.conditions else "`type`, `define` or `condition`")
        return result

    def _type(self) -> None:
        is_extension = self._accept("extend")
        if is_extension and not self._result.module:
            raise self._error("only a module can extend a type")
        self._expect("type")
        name = self._name("the type's name")
        self._record(f"extension of {name}" if is_extension else name)
        self._end_line()
        rewrites: Json = {}
        metadata: Json = {}
        if self._accept("relations"):
            self._end_line()
            while not rewrites or self._token == "define":
                self._expect("define")
                relation = self._name("the relation's name")
                self._record(f"{name}#{relation}")
                self._expect(":")
                user_types: list[Json] = []
                rewrites[relation] = self._rewrite(user_types, 0)
                metadata[relation] = {"directly_related_user_types": user_types}
                self._end_line()
        data = {"type": name, "relations": rewrites, "metadata": {"relations": metadata}}
        self._result.types.append(TypeDefinition(data, is_extension))

    def _rewrite(self, user_types: list[Json] | None, depth: int) -> Json:
        """`user_types` is None where a list of types is not allowed: it can only come first."""
        if depth > _NESTING:
            raise LimitError(self._file, self._line, f"nested deeper than the limit of {_NESTING} levels")
        operands = [self._operand(user_types, depth)]
        if (operator := self._token) not in _OPERATORS:
            return operands[0]
        while self._token in _OPERATORS:
            if self._token != operator or (operator == "but not" and len(operands) == 2):
                raise self._error(f"`{self._token}` after `{operator}` needs parentheses")
            self._advance()
            operands.append(self._operand(None, depth))
        if operator == "but not":
            return {"difference": {"base": operands[0], "subtract": operands[1]}}
        return {_OPERATORS[operator]: {"child": operands}}

    def _operand(self, user_types: list[Json] | None, depth: int) -> Json:
        if self._accept("("):
            inner = self._rewrite(user_types, depth + 1)
            self._expect(")")
            return inner
        if self._accept("["):
            if user_types is None:
                raise self._error("the list of types must come first in a definition")
            user_types.append(self._user_type())
            while self._accept(","):
                user_types.append(self._user_type())
            self._expect("]", "`,` or `]`")
            return {"this": {}}
        computed = {"computedUserset": {"relation": self._name("a relation, or a list such as [user]")}}
        if self._accept("from"):
            return {"tupleToUserset": computed | {"tupleset": {"relation": self._name("a relation")}}}
        return computed

    def _user_type(self) -> Json:
        self._skip_empty_lines()
        user_type: Json = {"type": self._name("a type")}
        if self._accept(":"):
            self._expect("*")
            user_type["wildcard"] = {}
        elif self._accept("#"):
            user_type["relation"] = self._name("a relation")
        if self._accept("with"):
            user_type["condition"] = self._name("a condition")
        self._skip_empty_lines()
        return user_type

    def _condition(self) -> None:
        self._expect("condition")
        name = self._name("the condition's name")
        self._record(f"condition {name}")
        self._expect("(")
        parameters: Json = {}
        while not parameters or self._accept(","):
            if not _NAME(self._token):
                raise self._unexpected("a parameter")
            if (parameter := self._advance()) in parameters:
                raise self._error(f"the parameter {parameter} is defined twice")
            self._expect(":")
            parameters[parameter] = self._parameter_type()
        self._expect(")", "`,` or `)`")
        self._result.conditions[name] = {"name": name, "expression": self._expression(), "parameters": parameters}
        self._end_line()

    def _parameter_type(self) -> Json:
        if self._token not in ("list", "map"):
            return self._scalar_type()
        container = self._advance()
        self._expect("<")
        element = self._scalar_type()
        self._expect(">")
        return {"type_name": f"TYPE_NAME_{container.upper()}", "generic_types": [element]}

    def _scalar_type(self) -> Json:
        if self._token not in _SCALARS:
            raise self._unexpected(f"one of {', '.join(_SCALARS)}")
        return {"type_name": f"TYPE_NAME_{self._advance().upper()}"}

    def _expression(self) -> str:
        if self._token != "{":
            raise self._unexpected("`{`")
        parts, start = [], self._end
        while match := _EXPRESSION_PART.match(self._text, self._end):
            parts.append("" if match["comment"] else match[0])
            self._end = match.end()
        if not self._text.startswith("}", self._end):
            raise self._error("the condition lacks a closing quote or `}`")
        self._line += self._text.count("\n", start, self._end)
        self._advance()
        self._expect("}")
        return "".join(parts).strip()

    def _record(self, name: str) -> None:
        if name in self._result.locations:
            raise self._error(f"{name} is defined twice")
        self._result.locations[name] = Location(self._file, self._line)

    def _advance(self) -> str:
        """Returns the token that it leaves. The token at the end of the text is empty."""
        left, match = self._token, _TOKEN.match(self._text, self._end)
        assert match
        self._line += left == "\n"
        self._token, self._end = match[1], match.end()
        return left

    def _accept(self, token: str) -> bool:
        return self._token == token and bool(self._advance())

    def _expect(self, token: str, wanted: str = "") -> None:
        if not self._accept(token):
            raise self._unexpected(wanted or f"`{token}`")

    def _name(self, wanted: str) -> str:
        if not _NAME(self._token) or self._token in _KEYWORDS:
            raise self._unexpected(wanted)
        return self._advance()

    def _end_line(self) -> None:
        if self._token not in ("\n", ""):
            raise self._unexpected("the end of the line")
        self._skip_empty_lines()

    def _skip_empty_lines(self) -> None:
        while self._token == "\n":
            self._advance()

    def _unexpected(self, wanted: str) -> InputError:
        found = {"\n": "the end of the line", "": "the end of the file"}.get(self._token, f"`{self._token[:40]}`")
        return self._error(f"expected {wanted}, and found {found}")

    def _error(self, cause: str) -> InputError:
        return InputError(self._file, self._line, cause)
