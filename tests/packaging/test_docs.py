"""The docs' commands are run, or at least parsed, and what is generated is current."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from seatrial.authz_operator.engines import opa
from seatrial.cli.main import seatrial
from tests.packaging.wheel import ROOT
from tests.support import node_engines
from tests.support.cluster import running_cluster
from tests.support.node import running_node
from tests.support.tools import tool
from tools.generate import generated

pytestmark = pytest.mark.long

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```sh(?: try=(\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)
CHECKED_OUTPUT = re.compile(r"^```\w+ checked\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page):
    return BLOCK.findall(page.read_text())


def script_of(page, top):
    """A block in the same folder as the one before goes on where that one ended, as a reader's shell does."""
    script, current = "", None
    for folder, text in blocks(page):
        if folder:
            script += text if folder == current else f"cd {top / folder}\n{text}"
            current = folder
    return re.sub(r"^(.*?) +# exits 1$", r"{ \1; } && exit 9 || [ $? = 1 ]", script, flags=re.MULTILINE)


def shown_output(page):
    """The pieces between the lines of `...`."""
    for block in CHECKED_OUTPUT.findall(page.read_text()):
        yield from re.split(r"^\.\.\.$", block, flags=re.MULTILINE)


def unwrapped(text):
    """A report wraps its lines at the terminal's width."""
    return " ".join(text.split())


@pytest.mark.parametrize("page", [page for page in PAGES if any(folder for folder, _ in blocks(page))], ids=name_of)
def test_the_commands_of_a_guide_work_in_order(page, tmp_path):
    """A line that ends in `# exits 1` must, and any other must succeed. A `checked` block must be printed."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = script_of(page, tmp_path)
    path = os.pathsep.join(
        map(str, [tmp_path, Path(sys.executable).parent, tool("kubectl").parent, os.environ["PATH"]])
    )
    environment = os.environ | {"PATH": path, "KUBECACHEDIR": str(tmp_path)}
    command = ["bash", "-euxo", "pipefail", "-c", f"trap 'kill $(jobs -p) 2>/dev/null || :' EXIT\n{script}"]
    if "mktemp" in script:
        environment["TMPDIR"] = str(tmp_path)
    with contextlib.ExitStack() as stack:
        if "opa-" in script or "seatrial operator run" in script:
            # In a node's network, the guide's fixed ports are free.
            node = stack.enter_context(running_node())
            for version in ("1.9.0", "1.17.0"):
                (tmp_path / f"opa-{version}").symlink_to(node_engines.opa(version))
                node.load_image(f"{opa.IMAGE}:{version}", {"/opa": node_engines.opa(version)}, ["/opa"])
            command, environment["KUBECONFIG"] = node.in_network(*command), str(node.inner_kubeconfig)
        elif "kubectl" in script:
            environment["KUBECONFIG"] = str(stack.enter_context(running_cluster()).kubeconfig)
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    for piece in shown_output(page):
        assert unwrapped(piece) in unwrapped(result.stdout) or unwrapped(piece) in unwrapped(result.stderr), piece


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_other_command_has_flags_that_exist_and_every_link_leads_somewhere(page):
    lines = (line for _, text in blocks(page) for line in text.replace("\\\n", " ").splitlines())
    for line in (line for line in lines if line.startswith("seatrial ")):
        _, *words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)
        command = seatrial
        while isinstance(command, click.Group) and not words[0].startswith("-"):
            command = command.get_command(None, words.pop(0))
        known = {flag for option in command.params for flag in option.opts} | {"--help"}
        assert {word.partition("=")[0] for word in words if re.match(r"--?\w", word)} <= known, line
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
            anchor
        )


def test_what_is_generated_is_current():
    for path, text in generated().items():
        assert (ROOT / path).read_text() == text, f"{path} is old: run make generate"


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 50
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "src/seatrial" / path).exists())] == []
