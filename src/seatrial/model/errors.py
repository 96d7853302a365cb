"""Failures that are the user's to fix. The command line prints them without a traceback, and exits 2."""


class SeatrialError(Exception):
    """The command could not run. The message names the cause and, where there is one, the next step."""


class InputError(SeatrialError):
    """A file cannot be used as it is written."""

    def __init__(self, file: str, line: int | None, cause: str) -> None:
        super().__init__(f"{file}:{line}: {cause}" if line else f"{file}: {cause}")
        self.file, self.line, self.cause = file, line, cause


class EncodingError(InputError):
    """`content` lets a caller see whether the file matters at all."""

    def __init__(self, file: str, line: int, content: bytes | bytearray) -> None:
        super().__init__(file, line, "not UTF-8 or UTF-16 text; save it as UTF-8")
        self.content = content


class LimitError(InputError):
    """Input is past one of the limits in `seatrial.model.limits`."""


def first_of(error: BaseException) -> BaseException:
    """Tasks that fail together mostly share a cause, so the first stands for the group."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
