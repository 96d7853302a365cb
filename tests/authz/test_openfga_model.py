"""Models as users keep them. The parser of the modelling language is held to that of OpenFGA's makers."""

import json
import random
import re

import pytest

from seatrial.authz.openfga_model import read_model
from seatrial.authz.openfga_rules import parts_of
from seatrial.authz.request_files import in_memory
from seatrial.model.errors import SeatrialError
from tests.support.node_programs import built_once, succeed

HEAD = "model\n  schema 1.1\ntype user\ntype doc\n  relations\n"
EVERYTHING = """# Comments may stand anywhere.
model
  schema 1.1 # also here

type user
type ns/team.v2
  relations
    define member: [user, user:*, ns/team.v2#member, user with recent]

type doc
  relations
    # A keyword can be a name.
    define type: [doc]
    define owner : [
      user,
      ns/team.v2#member with recent
    ]
    define can-edit: ([user] or owner) and (member from type but not (owner and type))
    define view: ((owner)) or can-edit or view from type

condition recent(now: timestamp, ages: list<duration>, by_name: map<string>, ip: ipaddress) {
  now > timestamp("2020-01-01T00:00:00Z") &&
    by_name["}"] == 'a"b' && ip.in_cidr("10.0.0.0/8")
}

condition small(x: int, y: uint, z: double, on: bool) { x < 10 }
"""
MODULES = {
    "core.fga": "module core\ntype user\ntype team\ntype doc\n  relations\n    define owner: [user]\n",
    "more/wiki.fga": (
        "module wiki\nextend type doc\n  relations\n    define edit: [user with small] or owner\n"
        "extend type team\n  relations\n    define member: [user]\ncondition small(x: int) {\n  x < 10\n}\n"
    ),
}
MOD = "schema: '1.2'\ncontents:\n  - core.fga\n  - more/wiki.fga\n"
_THEIRS = """
const {transformer} = require("@openfga/syntax-transformer");
const parse = (one) => typeof one === "string"
  ? transformer.transformDSLToJSONObject(one) : transformer.transformModuleFilesToModel(one, "1.2");
const inputs = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(inputs.map((one) => { try { return parse(one); } catch { return null; } })));
"""


def makers_parser(inputs):
    def install(folder):
        succeed("npm", "install", "--ignore-scripts", "--prefix", folder, "@openfga/syntax-transformer@0.2.2")

    folder = built_once("openfga-syntax-transformer-0.2.2", install)
    return json.loads(succeed("node", "-e", _THEIRS, cwd=folder, input=json.dumps(inputs), text=True))


def read(files):
    return read_model(in_memory({name: text.encode() for name, text in files.items()}), "the folder")


def ours(text):
    try:
        return read({"model.fga": text}).data
    except SeatrialError:
        return None


def plain(value):
    """The server takes an empty field for an absent one, except for `this` and `wildcard`."""
    if isinstance(value, dict):
        items = {key: plain(item) for key, item in value.items()}
        return {key: item for key, item in items.items() if item or key in ("this", "wildcard")}
    return list(map(plain, value)) if isinstance(value, list) else value


def random_definition(chance, depth=0):
    """About half are not allowed, for their mixed operators or the place of their list."""
    operands = ["a", "b from c", "[user]", "[user:*, doc#a with k]"]
    parts = []
    for _ in range(chance.randint(1, 3)):
        is_nested = depth < 2 and chance.random() < 0.3
        parts.append(
            f"({random_definition(chance, depth + 1)})" if is_nested else chance.choices(operands, [6, 4, 1, 1])[0]
        )
        parts.append(chance.choices(["or", "and", "but not"], [5, 1, 1])[0])
    return " ".join(parts[:-1])


def test_the_parser_agrees_with_the_makers():
    chance = random.Random(1)
    texts = [EVERYTHING, EVERYTHING.replace("\n", "\r\n"), "model\n  schema 1.1"]
    texts += [f"{HEAD}    define r: {random_definition(chance)}\n" for _ in range(300)]
    words = list(re.finditer(r"[\w.]+|&&|==|\S", EVERYTHING))
    texts += [EVERYTHING[: word.start()] + EVERYTHING[word.end() :] for word in words]
    *theirs, modular = makers_parser([*texts, [{"name": name, "contents": text} for name, text in MODULES.items()]])
    assert all(theirs[:3])
    assert 100 < theirs.count(None) < len(texts) - 100
    for text, expected in zip(texts, theirs, strict=True):
        assert plain(ours(text)) == plain(expected), text
    assert plain(read(MODULES | {"fga.mod": MOD}).data) == plain(modular)


def test_a_model_is_found_in_each_form_that_users_keep():
    text = f"{HEAD}    define owner: [user]\n"
    data = ours(text)
    for files in (
        {"model.fga": "\ufeff" + text, "stale.json": json.dumps(data | {"schema_version": "0"})},
        {"a.fga.yaml": json.dumps({"model": text}), "b.fga.yaml": json.dumps({"model": text, "tests": []})},
        {"model.json": json.dumps(data, indent=1), "tuples.json": "[]"},
        {"model.json": json.dumps({"authorization_model": data | {"id": "01"}})},
    ):
        assert read(files).data == data
    # The keys of a ConfigMap have no folders.
    flat = {"core.fga": MODULES["core.fga"], "wiki.fga": MODULES["more/wiki.fga"], "fga.mod": MOD}
    assert read(flat).data == read(MODULES | {"fga.mod": MOD}).data


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m.fga": f"{HEAD}    define a: b or c and d"}, "m.fga:6: `and` after `or` needs parentheses"),
        ({"m.fga": f"{HEAD}    define a: [user]\n\n    define a: b"}, "m.fga:8: doc#a is defined twice"),
        ({"m.fga": f"{HEAD}    define a: {'(' * 5000}"}, "m.fga:6: nested deeper"),
        ({"m.fga": EVERYTHING + "oops"}, "m.fga:27: expected `condition`, and found `oops`"),
        ({"s.fga.yaml": "name: a\nmodel: |\n  model\n    schema 1.1\n  typ user\n"}, "s.fga.yaml:5: expected `type`"),
        ({"a.fga": EVERYTHING, "b.fga": "model\n schema 1.1"}, "b.fga: is a second model, beside a.fga"),
        ({"core.fga": MODULES["core.fga"]}, "core.fga: is a module, and there is no fga.mod"),
        ({"core.fga": MODULES["core.fga"], "fga.mod": MOD}, "fga.mod:4: there is no file more/wiki.fga"),
        (MODULES | {"core.fga": "module a\ntype doc", "fga.mod": MOD}, "wiki.fga:5: no module defines the type team"),
        ({"README.md": "model"}, "the folder: holds no OpenFGA model"),
    ],
)
def test_a_bad_model_is_refused_with_its_place(files, message):
    with pytest.raises(SeatrialError, match=re.escape(message)):
        read(files)


def test_an_operand_that_goes_from_but_not_to_or_is_a_changed_part():
    def parts(definition):
        text = f"model\n schema 1.1\ntype doc\n relations\n  define view: {definition}\n"
        return parts_of(read_model(in_memory({"m.fga": text.encode()}), "policy").rules["doc#view"])

    assert parts("(a and b) but not banned") == {"a": {"&"}, "b": {"&"}, "banned": {"-"}}
    assert parts("banned or (b and a)") == {"a": {"&"}, "b": {"&"}, "banned": {""}}
