"""A TLS context that picks up a renewed certificate at the next handshake."""

import ssl
from collections.abc import Callable
from pathlib import Path

from seatrial.model.errors import SeatrialError


class Certificates:
    def __init__(self, certificate: Path, key: Path, on_reload: Callable[[str | None], None]) -> None:
        """`on_reload` is given the reason when changed files cannot be used."""
        self._files, self._on_reload = (certificate, key), on_reload
        self._seen = self._versions()
        self._current = self._load()
        self.context = self._load()
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (versions := self._versions()) != self._seen:
            self._seen = versions
            try:
                self._current = self._load()
                self._on_reload(None)
            except SeatrialError as error:
                # One file of the pair is often replaced a moment before the other.
                self._on_reload(str(error))
        connection.context = self._current

    def _versions(self) -> list[bytes]:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            # Without a password OpenSSL would ask for one on the terminal.
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            cause = "expected a PEM certificate and its own key, with no password"
            if not isinstance(error, ssl.SSLError):
                cause = str(error.strerror)
            raise SeatrialError(f"cannot use {self._files[0]} and {self._files[1]}: {cause}") from None
        return context
