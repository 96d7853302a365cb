"""Fills in the templates of an ApplicationSet, in both of Argo CD's styles.

Argo CD's Go templates have the functions of sprig, and so do Helm's. So Helm evaluates them, as the partials of a
chart that is made for the purpose.
"""

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from seatrial.gitops.deployable import fingerprint
from seatrial.gitops.remotes import Remotes
from seatrial.gitops.snapshot import StagingFolder
from seatrial.model.document import Json
from seatrial.model.errors import SeatrialError
from seatrial.model.paths import value_at
from seatrial.sources.helm_cli import HelmCommand, HelmError

NO_VALUE = "<no value>"
_TAG = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_PLAIN_FIELD = re.compile(r"\{\{ *((?:\.[A-Za-z_]\w*)+) *\}\}")
_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"""\{{\{{(?:{_STRING}|[^"`{{}}])*+\}}\}}""")
_WORD = re.compile(
    rf"{_STRING}|(?P<normalize>(?<![\w.$])normalize\b)"
    r"|(?P<slugify>(?<![\w.$])slugify\b(?: +(?P<length>[0-9]+)(?: +(?P<smart>true|false))?)?)"
    r"|(?P<chain>(?<![\w)$])(?:\$\w*)?(?:\.[A-Za-z_]\w*){2,})"
)
_LONGEST_NAME = 253

# Argo CD adds these two functions to sprig's. A partial takes one argument, so each form of slugify gets its own.
_NORMALIZE = """{{- define "normalize" -}}
{{ regexReplaceAll "[^-a-z0-9.]" (lower .) "-" | trunc 253 | trimAll "-." }}
{{- end -}}"""
_SLUGIFY = """{{- define "slugify-LENGTH-SMART" -}}
{{- $slug := regexReplaceAll "[-.]+" (include "normalize" .) "-" -}}
{{- $words := regexFind "^.*-" (trunc (int (add1 LENGTH)) $slug) -}}
{{- if or (eq LENGTH 0) (le (len $slug) LENGTH) }}{{ $slug }}
{{- else if and SMART $words }}{{ trimAll "-" $words }}
{{- else }}{{ trunc LENGTH $slug }}{{ end -}}
{{- end -}}"""
# The answer is encoded, because Helm drops "<no value>" from what a template prints.
_DRIVER = """{{- $filled := list -}}
{{- range $job := (.Files.Get "jobs.json" | fromJson).jobs -}}
{{- $filled = append $filled (include (printf "applicationset/templates/_%s" $job.template) $job.params) -}}
{{- end -}}
filled: {{ toJson $filled | b64enc }}
"""


@dataclass(frozen=True)
class Templates:
    remotes: Remotes
    is_go: bool
    # This is the option missingkey=error.
    is_strict: bool = False

    def fill(self, value: Any, each_params: Sequence[Json]) -> list[Any]:
        """Returns a copy of `value` for each set of parameters. Each key and each string is a template of its own."""
        texts = list(dict.fromkeys(text for text in _strings(value) if "{{" in text))
        jobs = [(text, params) for params in each_params for text in texts]
        answers = iter(self._go(jobs) if self.is_go else [_substituted(*job) for job in jobs])
        filled = ({text: next(answers) for text in texts} for _ in each_params)
        return [_replaced(value, one) for one in filled]

    def _go(self, jobs: list[tuple[str, Json]]) -> list[str]:
        plain = [_plain_fields(*job) for job in jobs]
        rest = [job for job, answer in zip(jobs, plain, strict=True) if answer is None]
        evaluated = iter(
            self.remotes.once(fingerprint(rest, self.is_strict), lambda: self._evaluate(rest)) if rest else ()
        )
        return [next(evaluated) if answer is None else answer for answer in plain]

    def _evaluate(self, jobs: list[tuple[str, Json]]) -> list[str]:
        numbers = {text: str(number) for number, text in enumerate(dict.fromkeys(text for text, _ in jobs))}
        functions = {_NORMALIZE}
        with StagingFolder() as chart:
            for text, number in numbers.items():
                chart.write(f"templates/_{number}", _for_helm(text, self.is_strict, functions.add).encode())
            chart.write("templates/_functions", "".join(sorted(functions)).encode())
            chart.write("templates/filled.yaml", _DRIVER.encode())
            chart.write("Chart.yaml", b"apiVersion: v2\nname: applicationset\nversion: 0.1.0\n")
            listed = [{"template": numbers[text], "params": params} for text, params in jobs]
            chart.write("jobs.json", orjson.dumps({"jobs": listed}))
            try:
                printed = HelmCommand("template", chart=chart.root).run()
            except HelmError as error:
                raise SeatrialError(f"its Go template fails: {_without_chart(error.cause)}") from None
        answers: list[str] = orjson.loads(base64.b64decode(printed.rpartition(b"filled: ")[2]))
        for (text, _), answer in zip(jobs, answers, strict=True):
            if self.is_strict and NO_VALUE in answer:
                raise SeatrialError(f"its Go template fails: a parameter is missing in {text}")
        return answers


def normalized(name: str) -> str:
    """Returns the name as Argo CD makes it fit for an object."""
    return re.sub(r"[^-a-z0-9.]", "-", name.lower())[:_LONGEST_NAME].strip("-.")


def actions_in(value: Any) -> str:
    """Returns all that stands between braces."""
    return " ".join(action for text in _strings(value) for action in _TAG.findall(text))


def _substituted(text: str, params: Json) -> str:
    """In the older style, a tag that names no text stays as it is."""

    def answer(tag: re.Match[str]) -> str:
        value = params.get(tag[1].strip())
        return value if isinstance(value, str) else tag[0]

    return _TAG.sub(answer, text)


def _plain_fields(text: str, params: Json) -> str | None:
    """Most templates only print parameters that are text, and need no Helm. Returns None for any other."""
    values = {field: value_at(params, tuple(field.split(".")[1:])) for field in _PLAIN_FIELD.findall(text)}
    if "{{" in _PLAIN_FIELD.sub("", text) or not all(isinstance(value, str) for value in values.values()):
        return None
    return _PLAIN_FIELD.sub(lambda match: str(values[match[1]]), text)


def _for_helm(text: str, is_strict: bool, define: Callable[[str], None]) -> str:
    def word(match: re.Match[str]) -> str:
        if match["normalize"]:
            return 'include "normalize"'
        if match["slugify"]:
            length, smart = match["length"] or "50", match["smart"] or "true"
            define(_SLUGIFY.replace("LENGTH", length).replace("SMART", smart))
            return f'include "slugify-{length}-{smart}"'
        if match["chain"] and not is_strict:
            # If .a is missing, .a.b fails in Helm and has no value in Argo CD. (.a).b has none in both.
            start, first, *rest = match["chain"].split(".")
            return "(" * len(rest) + f"{start}.{first}" + "".join(f").{field}" for field in rest)
        return match[0]

    return _ACTION.sub(lambda action: _WORD.sub(word, action[0]), text)


def _without_chart(cause: str) -> str:
    """Leaves out the places in the chart, which the user never wrote."""
    return " ".join(re.split(r"applicationset/templates/_[0-9]+\S*", cause)[-1].split())


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _replaced(value: Any, filled: dict[str, str]) -> Any:
    """Argo CD drops each key whose value is null."""
    if isinstance(value, dict):
        return {filled.get(key, key): _replaced(one, filled) for key, one in value.items() if one is not None}
    if isinstance(value, list):
        return [_replaced(item, filled) for item in value]
    return filled.get(value, value) if isinstance(value, str) else value
