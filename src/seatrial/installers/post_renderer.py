"""Lets Helm call a Python function as its post-renderer.

Helm 3 takes a program, and Helm 4 only a plugin. Either way it runs a script that talks to us over two pipes.
"""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import orjson

from seatrial.programs.scratch import folder_for_secrets

_PLUGIN = "seatrial"


@contextlib.asynccontextmanager
async def post_renderer(render: Callable[[bytes], bytes], is_helm_3: bool) -> AsyncIterator[tuple[str, dict[str, str]]]:
    """Yields Helm's flag, and the variables that it needs. What `render` raises is raised at the end."""
    with folder_for_secrets() as folder:
        (folder / _PLUGIN).mkdir()
        script, asked, answered = folder / _PLUGIN / "render", folder / "asked", folder / "answered"
        os.mkfifo(asked)
        os.mkfifo(answered)
        # Both stay open for reading and writing, so that neither side ever blocks on opening one.
        questions, answers = os.open(asked, os.O_RDWR | os.O_NONBLOCK), os.open(answered, os.O_RDWR)
        script.write_text(
            f"#!/bin/sh\ncd {shlex.quote(str(folder))} && cat >manifests && echo >asked && "
            'read -r result <answered && [ "$result" = done ] && cat manifests\n'
        )
        script.chmod(0o700)
        (folder / _PLUGIN / "plugin.yaml").write_bytes(orjson.dumps(_plugin(script)))
        is_asked, loop = asyncio.Event(), asyncio.get_running_loop()

        def take_question() -> None:
            """It reads at once, or the loop would report one question several times."""
            os.read(questions, 64)
            is_asked.set()

        loop.add_reader(questions, take_question)

        async def serve() -> None:
            try:
                while await is_asked.wait():
                    is_asked.clear()
                    file = folder / "manifests"
                    file.write_bytes(await asyncio.to_thread(render, file.read_bytes()))
                    os.write(answers, b"done\n")
            finally:
                os.write(answers, b"failed\n")

        serving = asyncio.create_task(serve())
        try:
            yield (
                f"--post-renderer={script if is_helm_3 else _PLUGIN}",
                {} if is_helm_3 else {"HELM_PLUGINS": str(folder)},
            )
        finally:
            loop.remove_reader(questions)
            serving.cancel()
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    await serving
            finally:
                os.close(questions)
                os.close(answers)


def _plugin(script: Path) -> dict[str, object]:
    return {
        "apiVersion": "v1",
        "type": "postrenderer/v1",
        "name": _PLUGIN,
        "version": "1.0.0",
        "runtime": "subprocess",
        "runtimeConfig": {"platformCommand": [{"command": str(script)}]},
    }
