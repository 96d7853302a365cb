"""Gives a live object other content, and keeps its field ownership.

That takes up to three writes: the content, the status, and managedFields, since whoever changes a field becomes its
owner. An annotation marks the object from the first to the last, and the record holds what is left to do.
"""

from seatrial.conversion.values import same
from seatrial.model.crd import Crd
from seatrial.model.document import Json, mapping
from seatrial.model.loss import lost, replaced
from seatrial.model.ownership import managed_entries
from seatrial.model.rules.upgrade import STEP_FAILED
from seatrial.storage.editing import Editor
from seatrial.upgrade.formats.vault import Vault
from seatrial.upgrade.halting import HaltError, about, refusal
from seatrial.upgrade.objects.content import body_of, marks_of, status_of
from seatrial.upgrade.objects.ownership import handed_back

MARK = "seatrial.dev/rewriting"
_INTENTS = "intent"


def is_marked(metadata: Json) -> bool:
    return MARK in mapping(metadata.get("annotations"))


def is_being_written(vault: Vault, shelf: str, metadata: Json) -> bool:
    """Whether it has the content that `shelf` notes. A run can be killed between the write and the note."""
    return is_marked(metadata) and mapping(vault.get(_INTENTS, metadata["uid"])).get("shelf") == shelf


class Reshaper:
    def __init__(self, crd: Crd, vault: Vault, shelf: str) -> None:
        """`shelf` gets a line for each object whose content was written."""
        self._crd, self._vault, self._shelf = crd, vault, shelf
        self._version = crd.reading_version
        self._writes_status_apart = "status" in crd.subresources(self._version)

    async def reshape(self, editor: Editor, wanted: Json, entries: list[Json], subject: Json | None = None) -> bool:
        """False if someone else wrote the status meanwhile, so that it may need converting again."""
        view = await editor.view(self._version)
        first = await self.intend(subject or view["metadata"], view, wanted, entries)
        patch = [{"op": "remove", "path": _pointer(key)} for key in self._first_part(view).keys() - first.keys()]
        patch += [
            {"op": "add", "path": _pointer(key), "value": value} for key, value in first.items() if key != "metadata"
        ]
        patch += [{"op": "add", "path": f"/metadata/{key}", "value": value} for key, value in first["metadata"].items()]
        reply = await editor.patch(self._version, patch)
        if not reply.ok:
            raise refusal(self._crd, view | wanted, reply)
        return await self.finish(editor, sent=body_of(wanted))

    async def intend(self, subject: Json, present: Json, wanted: Json, entries: list[Json]) -> Json:
        """Records the intent under the metadata `subject`, and returns what the first write must set."""
        intent: Json = {"shelf": self._shelf, "managedFields": entries}
        if self._writes_status_apart and not same(status_of(present), status_of(wanted)):
            intent |= {"from": status_of(present), "to": status_of(wanted)}
        await self._vault.put(_INTENTS, self._crd.name, subject, intent)
        marks = marks_of(wanted)
        marks["annotations"] = marks["annotations"] | {MARK: subject["uid"]}
        return self._first_part(wanted) | {"metadata": marks | {"managedFields": entries or [{}]}}

    async def finish(self, editor: Editor, sent: Json | None = None, skips_status_of: str = "") -> bool:
        """Of an object that `is_marked`, whichever step marked it. A rollback skips the status that it would undo."""
        view = await editor.view(self._version)
        subject = view["metadata"] | {"uid": view["metadata"]["annotations"][MARK]}
        intent = self._vault.get(_INTENTS, subject["uid"])
        if intent is None:
            message = f"It has the annotation {MARK}: a run with another record is rewriting it."
            raise HaltError(about(STEP_FAILED, self._crd, view, message, fix="Finish that run, or roll it back."))
        if sent is not None or not self._is_noted(intent["shelf"], subject["uid"]):
            await self._note(intent["shelf"], subject, view, sent)
        is_whole = "to" not in intent or any(same(status_of(view), intent[side]) for side in ("from", "to"))
        if (
            intent["shelf"] != skips_status_of
            and is_whole
            and "to" in intent
            and not same(status_of(view), intent["to"])
        ):
            change = {"op": "add", "value": intent["to"]["status"]} if intent["to"] else {"op": "remove"}
            await self._patch(editor, view, [change | {"path": "/status"}], "status")
        entries = handed_back(managed_entries({"metadata": editor.sighting.metadata}), intent["managedFields"])
        unmark = {"op": "remove", "path": "/metadata/annotations" + _pointer(MARK)}
        await self._patch(
            editor, view, [unmark, {"op": "add", "path": "/metadata/managedFields", "value": entries or [{}]}]
        )
        return is_whole

    def _is_noted(self, shelf: str, uid: str) -> bool:
        note = self._vault.get(shelf, uid)
        return note is not None and note["intent"] == self._vault.version_of(_INTENTS, uid)

    async def _note(self, shelf: str, subject: Json, view: Json, sent: Json | None) -> None:
        """Without `sent`, a run was killed just after its write, and the object may have been edited since."""
        note: Json = {"intent": self._vault.version_of(_INTENTS, subject["uid"]), "generation": None}
        if sent is not None:
            note["generation"] = subject["generation"]
            note |= {} if same(body_of(view), sent) else {"body": body_of(view)}
        await self._vault.put(shelf, self._crd.name, subject, note)
        if sent is not None and (paths := [*lost(sent, body_of(view)), *replaced(sent, body_of(view))]):
            message = "The server, or a mutating webhook, erased or changed this value as it was written."
            raise HaltError(about(STEP_FAILED, self._crd, view, message, paths[0]))

    async def _patch(self, editor: Editor, view: Json, patch: list[Json], subresource: str | None = None) -> None:
        reply = await editor.patch(self._version, patch, subresource=subresource)
        if not reply.ok:
            raise refusal(self._crd, view, reply)

    def _first_part(self, data: Json) -> Json:
        return body_of(data) | ({} if self._writes_status_apart else status_of(data))


def _pointer(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
