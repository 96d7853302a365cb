"""The least that a conversion webhook can do, on the libraries that Seatrial's uses: the baseline for its speed."""

import argparse
import socket
import ssl
import sys

import orjson
from aiohttp import web


async def convert(http):
    review = orjson.loads(await http.read())
    request = review.pop("request")
    for data in request["objects"]:
        data["apiVersion"] = request["desiredAPIVersion"]
    response = {"uid": request["uid"], "result": {"status": "Success"}, "convertedObjects": request["objects"]}
    return web.Response(body=orjson.dumps(review | {"response": response}), content_type="application/json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--tls-cert", "--tls-key", "--listen"):
        parser.add_argument(flag)
    flags = parser.parse_args()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(flags.tls_cert, flags.tls_key)
    listener = socket.create_server(("127.0.0.1", 0))
    application = web.Application(client_max_size=2**26)
    application.router.add_post("/convert", convert)
    print(f"Serving https://127.0.0.1:{listener.getsockname()[1]}/convert", file=sys.stderr, flush=True)
    web.run_app(application, sock=listener, ssl_context=tls, access_log=None, print=None)
