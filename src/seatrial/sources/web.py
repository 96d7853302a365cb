"""Downloads a file that the user named."""

from urllib.parse import urlsplit

from seatrial.model.addresses import is_loopback, shown
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import read_stream

_TIMEOUT = 60


def download(url: str) -> str:
    import http.client
    import urllib.request

    name = shown(url)
    try:
        require_tls(url, name)
        if urlsplit(url).username:
            raise SeatrialError(f"{name}: a URL cannot hold a user; download the file, and pipe it in as the source -")
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            require_tls(response.url, name)
            text = read_stream(response, name)
            if response.length:
                raise SeatrialError(f"could not download {name}: the connection closed before the end")
            if response.headers.get_content_type() == "text/html":
                raise SeatrialError(f"{name} is a web page; use the address of the raw file")
            return text
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "not a valid URL" if isinstance(error, http.client.InvalidURL) else getattr(error, "reason", error)
        raise SeatrialError(f"could not download {name}: {cause}") from None


def require_tls(url: str, name: str) -> None:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SeatrialError(f"could not download {name}: not a valid URL") from None
    if parts.scheme not in ("http", "https"):
        raise SeatrialError(f"{name} is not an https:// address")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        raise SeatrialError(f"{name}: plain HTTP is accepted only from this machine; use https://")
