"""`check --conversion`: each object that the rules change is judged as they would leave it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from seatrial.check.converted import judge_converted
from seatrial.check.docket import Docket
from seatrial.check.subjects import Place, Subject
from seatrial.conversion.errors import ConversionError
from seatrial.model.document import Json, split_api_version
from seatrial.model.rules.conversion import CONVERSION_FAILED
from seatrial.sandbox.session import for_each
from seatrial.sandbox.specimen import as_manifest
from seatrial.sandbox.verdict import Verdict

if TYPE_CHECKING:
    from seatrial.conversion.rules import Converted, Rules


class Conversions:
    def __init__(self, rules: "Rules | None", dockets: Mapping[str, Docket]) -> None:
        self._rules = rules
        self._by_kind = {(new.group, new.kind): one for one in dockets.values() if (new := one.trial.new)}
        self._results: list[tuple[Subject, Converted | ConversionError]] = []

    async def add(self, data: Json, place: Place, docket: Docket) -> None:
        result = self._convert(data)
        subject = await docket.add(data, place, is_converted=result is not None)
        if result is not None:
            self._results.append((subject, result))
            if not isinstance(result, ConversionError) and (target := self._docket_of(result.data)):
                target.has_visitors = True

    async def judge(self) -> None:
        """Once every docket has run, so that each new CRD is in place."""
        await for_each((pair for pair in self._results if not pair[0].verdicts), self._judge)

    def _convert(self, data: Json) -> "Converted | ConversionError | None":
        try:
            converted = self._rules and self._rules.convert(data)
        except ConversionError as error:
            return error
        return converted if converted and converted.changes else None

    async def _judge(self, pair: "tuple[Subject, Converted | ConversionError]") -> None:
        subject, result = pair
        if isinstance(result, ConversionError):
            subject.verdicts = [Verdict(CONVERSION_FAILED, f"{result.summary}.", result.path)]
            return
        target = self._docket_of(result.data)
        trial = target.trial if target else None
        if trial and trial.new:
            result = replace(result, data=as_manifest(result.data, trial.new))
        subject.verdicts = await judge_converted(trial, result, subject.specimen.namespace, subject.baseline)

    def _docket_of(self, data: Json) -> Docket | None:
        return self._by_kind.get((split_api_version(data["apiVersion"])[0], data["kind"]))
