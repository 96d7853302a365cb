"""A place in an object that is being built."""

import random
from dataclasses import dataclass

from seatrial.model.document import Json
from seatrial.model.paths import FieldPath, Step
from seatrial.schema.examples.hints import Hints


@dataclass(frozen=True)
class Spot:
    """`other` is the same field in the new schema, which a value had better fit too, to show one fault alone."""

    node: Json
    other: Json
    path: FieldPath = ()
    is_on_the_way: bool = False
    # Which of several items this is part of, since they may have to differ.
    index: int = 0
    chance: random.Random | None = None
    hints: Hints | None = None

    def child(self, step: Step, node: Json, other: Json | None, is_on_the_way: bool, index: int) -> "Spot":
        return Spot(node, other or {}, (*self.path, step), is_on_the_way, index, self.chance, self.hints)

    def is_hinted(self, *steps: Step) -> bool:
        return self.hints is not None and self.path + steps in self.hints
