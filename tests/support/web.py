"""Web servers on loopback: files, with or without a login, and a proxy."""

import base64
import contextlib
import datetime
import ipaddress
import select
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@contextlib.contextmanager
def serving(handler, identity=None, **state):
    """The server has `url`, the lines of its `requests`, and `state` as attributes. `identity` turns on TLS."""

    class Recording(handler):
        # A client that tries TLS first must be able to tell that the answer is HTTP.
        default_request_version = "HTTP/1.0"

        def log_request(self, *_):
            self.server.requests.append(self.requestline.rpartition(" ")[0])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Recording) as server:
        vars(server).update(state, requests=[], url=f"http{'s' * bool(identity)}://127.0.0.1:{server.server_port}")
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*identity)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Files(SimpleHTTPRequestHandler):
    """Needs the state `folder`."""

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)


class PrivateFiles(Files):
    """Needs the states `folder` and `login`, which is "USER:PASSWORD" or None. It adds each login to `logins=[]`."""

    def do_GET(self):
        given = self.headers["Authorization"]
        login = given and base64.b64decode(given.removeprefix("Basic ")).decode()
        self.server.logins.append(login)
        if self.server.login in (None, login):
            super().do_GET()
        else:
            self.send_error(401)


class Tunnel(BaseHTTPRequestHandler):
    """A proxy that leads every CONNECT to the loopback port in the state `port`, whatever host it names."""

    def do_CONNECT(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream, contextlib.suppress(OSError):
            self.send_response(200)
            self.end_headers()
            other = {self.connection: upstream, upstream: self.connection}
            while (ready := select.select(list(other), [], [], 120)[0]) and (data := ready[0].recv(65536)):
                other[ready[0]].sendall(data)


def write_identity(folder, name="test"):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    for extension, is_critical in (
        (x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False),
        (x509.BasicConstraints(ca=True, path_length=None), True),
    ):
        builder = builder.add_extension(extension, is_critical)
    files, pem = (folder / f"{name}.crt", folder / f"{name}.key"), serialization.Encoding.PEM
    files[0].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    files[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return files
