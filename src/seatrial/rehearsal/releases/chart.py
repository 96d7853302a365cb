"""A chart on disk, as far as the run needs to know it without a server."""

import asyncio
import re
from dataclasses import replace
from pathlib import Path

import orjson

from seatrial.installers.deletes import NEVER_DELETED
from seatrial.model.crd import KIND, CrdDelivery
from seatrial.model.document import Document, Json
from seatrial.model.reading import parse
from seatrial.model.release import ChartInstall
from seatrial.model.source import SourceOptions
from seatrial.sources.chart_files import chart_files
from seatrial.sources.helm import fetch_chart, render_chart, rendered_documents

_IS_IN_CRDS = re.compile(r"(?:[^/]+/)?(?:charts/[^/]+/)*crds/").match
_LOOKUP = re.compile(r"\{\{[^}]*\blookup\s").search
_RANDOM = re.compile(r"\b(?:rand[A-Z]\w*|gen[A-Z]\w*|uuidv4|now|htpasswd|bcrypt|shuffle|encryptAES)\b").search
_DATA_KINDS = frozenset({KIND, *NEVER_DELETED})
_KIND = re.compile(r"""^kind: *["']?([^\s"']*)""", re.MULTILINE)


class LocalChart:
    def __init__(self, install: ChartInstall, scratch: Path) -> None:
        """It blocks, and downloads a published chart into the new folder `scratch`."""
        scratch.mkdir()
        self.path = fetch_chart(install.chart, scratch)
        self.install = replace(install, chart=replace(install.chart, target=str(self.path), version=""))
        self.source, self.values = self.install.chart, install.chart.values
        files = {str(name): (content or b"").decode(errors="replace") for name, content in chart_files(self.path)}
        has_crds_folder = any(_IS_IN_CRDS(name) and "templates/" not in name for name in files)
        self._crds_folder: list[Document] | None = None if has_crds_folder else []
        self._reading = asyncio.Lock()
        templates = {name: text for name, text in files.items() if "templates/" in name and "/tests/" not in name}
        values = [text for name, text in files.items() if name.endswith("values.yaml")]
        values += [Path(file).read_text(errors="replace") for file in self.values.files if Path(file).is_file()]
        values += [*self.values.assignments, *self.values.text_assignments, self.values.installed.decode()]
        self.templates = "\n".join(templates.values())
        # Whatever API or kind the chart can ask for or write is named in here. So are the user's secret values.
        self.text = "\n".join([self.templates, *values])
        self.is_random = any(_RANDOM(action) for text in templates.values() for action in text.split("{{")[1:])
        looking = [text for name, text in templates.items() if _LOOKUP(text) and not name.endswith("NOTES.txt")]
        # A value can hold a template too, and nothing says what that one goes into.
        is_in_values = any(_LOOKUP(text) for text in values)
        # A lookup that only fills a Secret or a ConfigMap cannot make the upgrade fail or delete.
        self.lookups_matter = is_in_values or any(
            set(_KIND.findall(text) or [""]) - {"Secret", "ConfigMap"} for text in looking
        )
        # These templates look something up, and have an object that holds data.
        self.guards_of_data = {text for text in looking if _DATA_KINDS.intersection(_KIND.findall(text))}

    async def read_crds_folder(self, kube_version: str, api_versions: tuple[str, ...]) -> list[Document]:
        """Only a render tells which subcharts are on. The answer is kept, so this can be called ahead of time."""
        async with self._reading:
            if self._crds_folder is None:
                rendered = await self.render(kube_version, api_versions)
                self._crds_folder = [one for one, delivery in rendered if delivery is CrdDelivery.CRDS_FOLDER]
        return self._crds_folder

    async def render(self, kube_version: str, api_versions: tuple[str, ...]) -> list[tuple[Document, CrdDelivery]]:
        """Renders it without a server, so `lookup` finds nothing. Raises SeatrialError with Helm's reason."""
        release = self.install.namespace, self.install.name
        options = SourceOptions(kube_version=kube_version, api_versions=api_versions, release=release)
        return await asyncio.to_thread(lambda: list(render_chart(self.source, options)))

    def documents_of(self, record: Json) -> tuple[list[Document], list[Document]]:
        """Returns the manifests and the hooks of Helm's record, each with the template that it comes from."""
        hooks = "".join(f"---\n# Source: {one['path']}\n{one['manifest']}\n" for one in record.get("hooks") or [])
        manifest = str(record.get("manifest") or "")
        # What a post-renderer of Helm 3 returns has no file of its own.
        manifest = re.sub(r"^# Source: (?=[^/\n]*$)", "# Source: chart/", manifest, flags=re.MULTILINE)
        manifests, hooked = (list(rendered_documents(text, self.source, self.path)) for text in (manifest, hooks))
        return manifests, hooked

    def post_rendered(self, documents: list[Document]) -> list[Document]:
        """It blocks, and raises SeatrialError if the post-renderer fails."""
        assert self.install.post_renderer
        output = self.install.post_renderer(b"".join(b"---\n%b\n" % orjson.dumps(one.data) for one in documents))
        return [one for one in parse(output.decode(), self.source.name) if one.is_manifest]
