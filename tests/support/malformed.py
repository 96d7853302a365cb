"""Every way to spoil one value of a document."""

WRONG_VALUES = (None, True, -1, 1.5, "", "[", [], [None], [[]], {}, {"a": None})


def malformed(data, values=WRONG_VALUES):
    """Copies of `data` in which one value is another, or one key is missing."""
    yield from values
    if isinstance(data, dict):
        for key, value in data.items():
            yield {other: kept for other, kept in data.items() if other != key}
            yield from (data | {key: spoilt} for spoilt in malformed(value, values))
    elif isinstance(data, list):
        for index, value in enumerate(data):
            yield from ([*data[:index], spoilt, *data[index + 1 :]] for spoilt in malformed(value, values))
