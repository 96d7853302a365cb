"""HTTPS servers on loopback that stand beside a test's API server: its webhooks, and a proxy in front of it."""

import base64
import contextlib
import inspect
import json

from aiohttp import web


@contextlib.asynccontextmanager
async def serving(site, handler):
    """Yields the address."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=site.server_tls()).start()
    try:
        yield f"https://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Webhooks:
    def __init__(self, site):
        self._site, self._handlers = site, []
        self._address = site.background.enter(serving(site, self._answer))

    def conversion(self, convert):
        """A CRD's `spec.conversion`. `convert(object, version)` edits the object in place."""

        async def handle(request):
            for data in request["objects"]:
                if data["apiVersion"] != request["desiredAPIVersion"]:
                    convert(data, request["desiredAPIVersion"].rpartition("/")[2])
                    data["apiVersion"] = request["desiredAPIVersion"]
            return {"result": {"status": "Success"}, "convertedObjects": request["objects"]}

        webhook = {"conversionReviewVersions": ["v1"], "clientConfig": self._add(handle)}
        return {"strategy": "Webhook", "webhook": webhook}

    def admission(self, name, decide, rules, kind="Validating", **more):
        """A webhook configuration. `decide(request)` gives None to allow, text to deny, or a JSON patch."""

        async def handle(request):
            answer = decide(request)
            answer = await answer if inspect.isawaitable(answer) else answer
            if isinstance(answer, str):
                return {"allowed": False, "status": {"message": answer}}
            patch = {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(answer).encode()).decode()}
            return {"allowed": True} | (patch if answer else {})

        webhook = {
            "name": f"check.{name}",
            "clientConfig": self._add(handle),
            "rules": rules,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
            "timeoutSeconds": 30,
        }
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": f"{kind}WebhookConfiguration",
            "metadata": {"name": name},
            "webhooks": [webhook | more],
        }

    def _add(self, handle):
        self._handlers.append(handle)
        return self._site.client_config(f"{self._address}/{len(self._handlers) - 1}")

    async def _answer(self, http):
        if not http.path[1:].isdecimal():
            return web.Response(status=404)
        review = await http.json()
        request = review.pop("request")
        response = await self._handlers[int(http.path[1:])](request)
        return web.json_response(review | {"response": response | {"uid": request["uid"]}})
