"""A CRD whose two versions differ in every way that the golden rules describe, and in fields that they do not name."""

from tests.support.crds import INTEGER, STRING, array, crd, obj, version

BOOLEAN = {"type": "boolean"}
FREE = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def enum(*values):
    return STRING | {"enum": list(values)}


SPECS = {
    "v1alpha1": obj(
        size=INTEGER,
        parts=array(obj(name=STRING, colour=STRING, legacy=BOOLEAN)),
        seconds=INTEGER,
        mode=enum("fast", "quick", "slow"),
        debug=BOOLEAN,
        host=STRING,
        secret=STRING,
        image=obj(["tag"], tag=STRING),
        onlyOld=obj(a=STRING),
        values=FREE,
    ),
    "v1": obj(
        scale=obj(replicas=INTEGER, most=INTEGER),
        parts=array(obj(name=STRING, color=STRING, weight={"type": "number"})),
        timeout=STRING,
        mode=enum("Fast", "Slow", "Adaptive"),
        debug=enum("Verbose", "Quiet", "Trace"),
        hosts=array(STRING),
        secret=obj(name=STRING, namespace=STRING),
        image=STRING,
        onlyNew=array(STRING),
        values=FREE,
    ),
}
STATUSES = {"v1alpha1": obj(count=INTEGER), "v1": obj(replicas=INTEGER, phase=STRING)}


def widget_crd(group, storage="v1", **more):
    versions = [version(name, SPECS[name], status=STATUSES[name], storage=name == storage) for name in SPECS]
    return crd(*versions, group=group, **more)


def random_instance(random, schema):
    if "enum" in schema:
        return random.choice(schema["enum"])
    if schema is FREE:
        return random.choice([{}, {"a": [1, {"b": None}], "c.d": 2**53 + 1}])
    if schema["type"] == "object":
        names = [name for name in schema["properties"] if name in schema.get("required", ()) or random.random() < 0.7]
        return {name: random_instance(random, schema["properties"][name]) for name in names}
    if schema["type"] == "array":
        return [random_instance(random, schema["items"]) for _ in range(random.randint(0, 3))]
    values = {
        "string": ["", "a", "30s", "1m", "<é😀>\n"],
        "integer": [0, 7, -1],
        "number": [0.5, 3],
        "boolean": [True, False],
    }
    return random.choice(values[schema["type"]])
