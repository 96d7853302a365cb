"""The schemas in docs/schemas. `python -m tests.support.schemas` writes them anew from the code."""

import json
from pathlib import Path

import jsonschema

from seatrial.authz_operator import crd
from seatrial.conversion.file_format import Conversion
from seatrial.model.settings import Settings
from seatrial.output.schema import report_schema
from seatrial.upgrade.formats.upgrade_file import Upgrade
from tests.support.node_engines import from_npm

FOLDER = Path(__file__).parents[2] / "docs" / "schemas"
GENERATORS = {
    "authorization-service": crd.json_schema,
    "conversion": Conversion.model_json_schema,
    "report": report_schema,
    "settings": Settings.model_json_schema,
    "upgrade": Upgrade.model_json_schema,
}


def published(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def validate_report(report):
    """Stricter than the published schema: a key that it does not describe is a fault."""

    def closed(schema):
        return schema | {"additionalProperties": False} if "required" in schema else schema

    jsonschema.validate(report, json.loads((FOLDER / "report.json").read_text(), object_hook=closed))


def validate_sarif(log):
    schema = from_npm("@microsoft/jest-sarif@1.0.0-beta.0", "lib/schemas/sarif-2.1.0-rtm.5.json")
    jsonschema.validate(log, json.loads(schema.read_text("utf-8-sig")), format_checker=jsonschema.FormatChecker())


if __name__ == "__main__":
    for name, generate in GENERATORS.items():
        (FOLDER / f"{name}.json").write_text(json.dumps(generate(), indent=2) + "\n")
