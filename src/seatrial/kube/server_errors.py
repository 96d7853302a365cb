"""The English texts of the API server's errors and warnings, from Kubernetes 1.25 to 1.34.

The server gives many failures no code of their own, so only their text tells them apart. No other module matches that
text: when a release rewords a message, this is the file to change.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from seatrial.model.paths import FieldPath

# This stands for the part of a message that is left out.
GAP = "..."
UNDECLARED_FIELD = "field not declared in schema"

_REMOVED_VERSION = re.compile(r"invalid group/version: [\w.-]+/([\w-]+)")
_UNDECODABLE = re.compile(r"is registered for version|is not registered|invalid group/version")
_DENIER = re.compile(r"""(admission webhook "[^"]+") denied the request|(ValidatingAdmissionPolicy '[^']+')""")
_ETCD_FAILURE = re.compile(r"etcdserver: (?!request is too large)|code = Unavailable")
_UNKNOWN_FIELD = re.compile(r'unknown field \\"(.*)\\""$')
# The server cuts its warnings short at 4,096 characters.
_LONGEST_WHOLE_WARNINGS = 3800

_WITH_VALUE = re.compile(r"(Invalid value|Unsupported value|Duplicate value|Too many|Not found): (.*)", re.DOTALL)
_GO_VALUE = re.compile(r'"(?:\\.|[^"\\])*"|(?:map|\[\]).*\}(?=: |$)|[^:]*', re.DOTALL)
_NAMES_FIELD = re.compile(r'^"([^"]*)" (?=must (?:not )?validate )')
_IN_BODY = re.compile(r"^.*? in body ")
_ECHOED_VALUE = re.compile(r"^(must be of type [\w,-]+): .*", re.DOTALL)
_APPLY_CAUSE = re.compile(r"(?:: |^ +)(\.\S.*?): (.*)$", re.MULTILINE)
_APPLY_VALUE = re.compile(r"(?:, got| for key) .*|element \d+: ")
_ALLOWED = "the allowed values are "
_QUOTED = re.compile(r'"((?:\\.|[^"\\])*)"')

_NUMBER = r"(?P<number>-?[0-9][0-9.e+-]*)"
_JSON_TYPE = "(?:string|integer|number|boolean|bool|object|array|null)"
# The groups `number` and `text` are printed only if a CRD holds them. The other parts never come from an object.
_PHRASES = [
    re.compile(phrase)
    for phrase in (
        rf"should be at (?:most|least) {_NUMBER} chars long",
        rf"should be (?:a multiple of|(?:less|greater) than(?: or equal to)?) {_NUMBER}",
        rf"should have at (?:most|least) {_NUMBER} (?:items|properties)",
        rf"Too long: may not be (?:longer|more) than {_NUMBER}(?: bytes?| characters?)?",
        rf"Too (?:many|long): must have at most {_NUMBER} (?:items?|bytes?)",
        r"should match '(?P<text>(?s:.*))'",
        rf"must be of type {_JSON_TYPE}(?:,{_JSON_TYPE})*",
        r"must be of type (?P<text>[\w-]+)",
        r"must validate (?:at least one schema \(anyOf\)|all the schemas \(allOf\)(?:\. None validated)?)",
        r"must validate one and only one schema \(oneOf\)(?:\. Found (?:none valid|[0-9] valid alternatives))?",
        r"must not validate the schema \(not\)",
        r"should be a non-negative integer|must be an object for an array of list-type map|must be a string",
        # These are about metadata.
        r"Required value: (?:name or generateName is required|must not be empty)",
        r"a lowercase RFC 1123 (?:subdomain|label) must consist of lower case alphanumeric characters",
        r"(?:name part must|a valid label must be an empty string or) consist of alphanumeric characters",
        rf"must be no more than {_NUMBER} (?:characters|bytes)",
        r"field is immutable|no new finalizers can be added if the object is being deleted",
        # These come from server-side apply.
        r"expected (?:numeric \(int or float\)|string|boolean|list|map|any scalar)",
        rf"{UNDECLARED_FIELD}|duplicate entries",
        r"associative list with keys has an element that omits key field \"(?P<text>[^\"]*)\"(?: \(and doesn't have "
        r"default value\))?",
        r"associative list with(?:out)? keys (?:may not have|has an element that)",
        r"failed to create typed (?:live|patch) object|failed to prune fields",
        # These are about CEL's cost budget.
        r"running out of cost budget, no further validation rules will be run",
        r"call cost exceeds limit for messageExpression",
        # These are about a request as a whole.
        rf"cannot unmarshal {_JSON_TYPE} into Go struct field (?:ObjectMeta|OwnerReference)[\w.]*",
        r"request is too large|[Rr]equest entity too large|request to convert CR (?:to|from) an invalid group/version",
        r"the object has been modified|because it is being terminated|exceeded quota|already exists|not found$",
        r"failed calling webhook \"[\w.-]+\"",
        r"cannot (?:get|list|create|update|patch|delete) resource \"[\w/]+\" in API group \"[\w.-]*\"",
        r"^(?:Required value|Duplicate value|Too long|Too many|Forbidden|Not found|Unsupported value|Invalid value)",
    )
]
_EVALUATION_ERROR = re.compile(
    r"no such (?:key|overload|attribute)|index out of (?:bounds|range)|(?:division|modulus) by zero|"
    r"(?:integer|duration|timestamp) overflow|type conversion error|URL parse error|actual cost limit exceeded"
)


def removed_version(message: str) -> str | None:
    """Returns the version that an object is stored at, if the message says that its CRD no longer has it."""
    match = _REMOVED_VERSION.search(message)
    return match[1] if match else None


def is_undecodable(message: str) -> bool:
    """Says whether etcd holds an object, custom or built in, at a version that the server does not know."""
    return bool(_UNDECODABLE.search(message))


def denier(message: str) -> str | None:
    """Returns the admission webhook or policy that refused a request."""
    match = _DENIER.search(message)
    if match is None:
        return None
    return match[1] or match[2]


def denial_reason(message: str) -> str:
    """Returns the words of the admission webhook that refused a request. They can quote the object."""
    return message.partition(" denied the request")[2].removeprefix(":").strip()


def without_proxy_error(message: str) -> str:
    """A sandbox's proxy refuses a webhook that no pod serves, in words that blame the sandbox and name a random IP."""
    found = re.search(r'Post "https://([^/"?]+)[^"]*": proxy error from .* code 403', message)
    return f"nothing answers for its webhook at {found[1]}." if found else message


def is_from_admission_webhook(message: str) -> bool:
    """Says whether an admission webhook refused the request, or could not be asked."""
    return bool(denial_reason(message)) or "failed calling webhook" in message


def denying_policy(message: str) -> str | None:
    """Returns the name of the admission policy that refused a request."""
    kind, _, name = (denier(message) or "").partition(" ")
    return name.strip("'") if kind == "ValidatingAdmissionPolicy" else None


def is_conversion_webhook_failure(message: str) -> bool:
    return "conversion webhook" in message


def is_etcd_failure(message: str) -> bool:
    """A request that is too large does not count, since that is the object's fault."""
    return bool(_ETCD_FAILURE.search(message))


def is_policy_misconfigured(message: str) -> bool:
    """Says whether an admission policy denied a request only because it cannot find its parameters."""
    return "failed to configure policy" in message or "failed to configure binding" in message


def skipped_cel_rules(message: str) -> bool:
    """A wrong type, a missing field, an enum or a size keeps the server from running any CEL rule."""
    return "some validation rules were not checked" in message


def names_unknown_field(message: str, path: FieldPath) -> bool:
    """Says whether a refusal by strict decoding lists this field."""
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    return f'"{name}"' in message


def unknown_field_names(warnings: Sequence[str]) -> list[str] | None:
    """Returns the fields that the server dropped, or None if there were too many for it to name."""
    if sum(map(len, warnings)) > _LONGEST_WHOLE_WARNINGS:
        return None
    return [match[1] for match in map(_UNKNOWN_FIELD.search, warnings) if match]


def conflict_without_time(message: str) -> str:
    """A conflict of server-side apply ends with the time of the other manager's write."""
    return re.sub(r" at [0-9T:Z-]+$", "", message)


def is_required_value(text: str) -> bool:
    return text.startswith("Required")


def blames_combination(text: str, keyword: str) -> bool:
    """`keyword` is allOf, anyOf, oneOf or not."""
    return f"({keyword})" in text


def without_error_type(text: str) -> str:
    return text.removeprefix("Forbidden: ").removeprefix("Required value: ")


def parse_cause(field: str, text: str) -> tuple[str, str]:
    """Returns the field that one cause of a refusal blames, and its text without the value that it quotes."""
    if quoted := _WITH_VALUE.match(text):
        detail = quoted[2][_length_of_value(quoted[2]) :].removeprefix(": ")
        text = detail if quoted[1] == "Invalid value" and detail else f"{quoted[1]}: {detail}".removesuffix(": ")
        text = text.replace("Unsupported value: supported values:", _ALLOWED.rstrip())
    # A combination names its field in the text: from the root, or from the status if only that is written.
    named = _NAMES_FIELD.match(text) if field in ("<nil>", "status", "status.<nil>") else None
    field = field.removesuffix("<nil>") + (f".{named[1]}" if named else "")
    return field, _ECHOED_VALUE.sub(r"\1", _IN_BODY.sub("", _NAMES_FIELD.sub("", text)))


def _length_of_value(text: str) -> int:
    try:
        length = json.JSONDecoder().raw_decode(text)[1]
    except json.JSONDecodeError:
        value = _GO_VALUE.match(text)
        # From 1.34 on, the server leaves out a value that is a list or a mapping.
        length = value.end() if value and text.startswith(('"', "map[", "[]")) else 0
    return length if text[length : length + 2] in ("", ": ") else 0


def parse_apply_causes(message: str) -> Iterator[tuple[str, str]]:
    """Yields each field and text of a failed server-side apply, which lists its causes only in its message."""
    if message.startswith("failed to create typed"):
        for field, text in _APPLY_CAUSE.findall(message):
            yield field, _APPLY_VALUE.sub("", text)


def failed_cel_rule(name: str) -> str:
    """Returns what the server says when a CEL rule with no message is false."""
    return f"failed rule: {name}"


def cel_evaluation_error(text: str, name: str, is_public: Callable[[str], bool]) -> str | None:
    """Returns the public part of a text which says that the CEL rule `name` could not be evaluated."""
    if not text.endswith((f" evaluating rule: {name}", f" for rule: {name}")):
        return None
    text = text.removesuffix(name)
    key = re.match(r"no such key: (\S+) evaluating", text)
    if key and is_public(key[1]):
        error = f"no such key: {key[1]}"
    elif known := _EVALUATION_ERROR.search(text):
        error = known[0]
    else:
        error = "an error"
    return f"{error} evaluating rule: {name}"


def fixed_phrase(text: str, is_public: Callable[[str], bool]) -> str:
    """Returns the server's own phrase in a text, with a gap for each value that is not public, or else ""."""
    if text.startswith(_ALLOWED):
        return _ALLOWED + ", ".join(one[0] if is_public(one[1]) else GAP for one in _QUOTED.finditer(text))
    for phrase in _PHRASES:
        if match := phrase.search(text):
            for group, value in match.groupdict().items():
                if not is_public(value):
                    return text[match.start() : match.start(group)] + GAP + text[match.end(group) : match.end()]
            return match[0]
    return ""
