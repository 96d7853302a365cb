"""The transform that takes one live object to the next release. It can meet the same object any number of times."""

from seatrial.conversion.errors import ConversionError
from seatrial.conversion.values import same
from seatrial.model.document import Json
from seatrial.model.ownership import managed_entries, version_of
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.storage.editing import Editor
from seatrial.storage.relabelling import applies_manifest
from seatrial.upgrade.halting import HaltError, about
from seatrial.upgrade.objects.content import body_of, has_same_content
from seatrial.upgrade.objects.converter import Converter
from seatrial.upgrade.objects.history import History
from seatrial.upgrade.objects.ownership import Lineage
from seatrial.upgrade.objects.reshaping import Reshaper, is_marked
from seatrial.upgrade.objects.storing import Storer


class Mover:
    """Without a converter it only stores the object again."""

    def __init__(self, storer: Storer, history: History, converter: Converter | None = None) -> None:
        self.crd, self.storer, self._history, self._converter = storer.crd, storer, history, converter
        self._version = self.crd.reading_version
        self._reshaper = Reshaper(self.crd, history.vault, history.converted)

    @property
    def listed_versions(self) -> list[str]:
        return list(dict.fromkeys([*self.storer.carrier.listed_versions, *[self._version] * bool(self._converter)]))

    async def __call__(self, editor: Editor) -> bool:
        """False asks for another visit."""
        if is_marked(editor.sighting.metadata):
            await self._reshaper.finish(editor)
        if self._converter:
            try:
                return await self._convert(editor, self._converter)
            except ConversionError as error:
                subject = {"metadata": editor.sighting.metadata}
                raise HaltError(about(STEP_FAILED, self.crd, subject, f"{error.summary}.", error.path)) from None
        if not self._history.is_current(editor.sighting.metadata):
            await self._history.keep(self.crd.name, await editor.view(self._version))
        return await self.storer.store(editor)

    async def _convert(self, editor: Editor, converter: Converter) -> bool:
        view = await editor.view(self._version)
        source, is_revisit = self._in_old_shape(view, converter)
        converted = converter.convert(source, is_partial=is_revisit) if source else None
        if misfits := converter.new.misfits(body_of(converted.data if converted else view)):
            message = "The new CRD cannot hold this value, and the rules do not convert it."
            raise HaltError(about(STEP_FAILED, self.crd, view, message, misfits[0]))
        if not (source and converted and converted.changes) or has_same_content(converted.data, view):
            await self._history.keep(self.crd.name, view)
            return await self.storer.store(editor)
        await self.storer.require_harmless(editor)
        entries = managed_entries(view)
        if is_revisit:
            await self._history.keep(self.crd.name, view)
        await self._history.keep_before(self.crd.name, source | {"metadata": source["metadata"] | _entries(view)})
        for entry in filter(applies_manifest, entries):
            if version_of(entry) != self._version:
                await self.storer.live.remember_applier(version_of(entry), str(entry.get("manager")))
        carried = Lineage(source, converter.old, converted, converter.new).forward(entries)
        carried = [entry | {"apiVersion": view["apiVersion"]} for entry in carried]
        return await self._reshaper.reshape(editor, converted.data, carried)

    def _in_old_shape(self, view: Json, converter: Converter) -> tuple[Json | None, bool]:
        """None if it has the new one. Also says whether it was converted before."""
        history, uid = self._history, view["metadata"]["uid"]
        as_old = converter.old.filled(view | converter.old.identity)
        if history.is_current(view["metadata"]):
            return as_old, False
        before = history.before(uid)
        by_old, by_new = converter.writers(view)
        fits = not converter.new.misfits(view)
        if before and history.has(history.converted, uid):
            return (None if fits and not by_old else converter.unconverted(view, before)), True
        is_unedited = before is not None and same(body_of(before), body_of(as_old))
        if by_new and not is_unedited:
            return (None if fits else view | converter.old.identity), True
        return as_old, False


def _entries(view: Json) -> Json:
    return {"managedFields": managed_entries(view)}
