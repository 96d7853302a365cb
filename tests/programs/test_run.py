import pytest

from seatrial.model import limits
from seatrial.model.errors import SeatrialError
from seatrial.programs.run import run


def test_arguments_reach_a_program_as_text_and_not_through_a_shell():
    assert run("printf", "%s", "$(id); `id` *", doing="print") == b"$(id); `id` *"


def test_a_failure_quotes_the_program_and_gives_none_of_its_output():
    with pytest.raises(SeatrialError, match=r"^could not render: sh said: no luck$"):
        run("sh", "-c", "echo secret; echo no luck >&2; exit 1", doing="render")


def test_a_program_that_prints_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", limits.MIB)
    with pytest.raises(SeatrialError, match="printed more than the limit of 1 MiB"):
        run("yes", doing="render")
