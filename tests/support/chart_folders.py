"""Small charts, as folders and as archives."""

import io
import json
import tarfile


def chart_files(name="widgets", version="1.0.0", files=None, **metadata):
    """Maps each name to its content. What is neither text nor bytes is written as JSON."""
    files = {"Chart.yaml": {"apiVersion": "v2", "name": name, "version": version} | metadata} | (files or {})
    texts = {key: value if isinstance(value, str | bytes) else json.dumps(value) for key, value in files.items()}
    return {key: text.encode() if isinstance(text, str) else text for key, text in texts.items()}


def write_chart(folder, files=None, **metadata):
    for name, content in chart_files(files=files, **metadata).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def packed_chart(name, files=None, **metadata):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as members:
        for file, content in chart_files(name, files=files, **metadata).items():
            member = tarfile.TarInfo(f"{name}/{file}")
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def config_map(name, **data):
    """Each of `data` is a template."""
    lines = "".join(f"  {key}: {value}\n" for key, value in data.items())
    return f"apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}}}\ndata:\n{lines}"
