"""The Action under the real `act`, the GitLab recipe, and what a pull request can and cannot do to its own gate."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from seatrial.sandbox.binaries import DEFAULT_MINOR, find_binaries
from tests.gitops.test_command import NO_SANDBOX, ROOT, shell
from tests.support.command import in_process
from tests.support.crds import INTEGER, STRING, obj, simple_crd
from tests.support.forge import BOT, PERSON, TOKEN, Forge
from tests.support.gitops import helm_release, source
from tests.support.schemas import validate_report, validate_sarif
from tests.support.sources import widget, write_files
from tests.support.tools import tool
from tests.support.web import serving

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
RECIPES = [
    yaml.safe_load(one) for one in re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)
]
MARKER = "<!-- seatrial:check -->"
SETTINGS = {"apiVersion": "seatrial.dev/v1", "kind": "Settings"}


def accepting(rule):
    return SETTINGS | {"exceptions": [{"rule": rule, "owner": "me", "reason": "Agreed.", "expires": "2999-01-01"}]}


@pytest.fixture
def act(repository, tmp_path):
    """Runs the Action on the repository's last commit. Only GitHub's API and its cache are stand-ins."""
    cache_log, home = tmp_path / "cache.log", tmp_path / "home"
    for verb in ("restore", "save"):
        step = {"shell": "bash", "run": f"echo {verb} ${{{{ inputs.key }}}} ${{{{ inputs.path }}}} >> {cache_log}"}
        inputs = {name: {"description": name} for name in ("key", "path", "restore-keys")}
        stand_in = {"name": verb, "inputs": inputs, "runs": {"using": "composite", "steps": [step]}}
        write_files({f"cache/{verb}/action.yml": stand_in}, tmp_path)
    write_files({"action/action.yml": (ROOT / "action.yml").read_text(), "home/bin/sudo": "#!/bin/false\n"}, tmp_path)
    (home / "bin/sudo").chmod(0o755)
    asyncio.run(find_binaries(DEFAULT_MINOR))

    def run(event, forge, **inputs):
        base, head = repository.git("rev-parse", "HEAD^", "HEAD").decode().split()
        keep = f'cp "${{{{ steps.it.outputs.report }}}}" "${{{{ steps.it.outputs.sarif }}}}" {tmp_path}'
        steps = [
            {"run": f"git clone --quiet {repository.root} ."},
            {"id": "it", "uses": "acme/seatrial@main", "with": {"python": sys.executable} | inputs},
            {"if": "always()", "run": f"{keep}; echo verdict=${{{{ steps.it.outputs.verdict }}}}"},
        ]
        workflow = {"on": event, "jobs": {"check": {"runs-on": "ubuntu-24.04", "steps": steps}}}
        payload = {"pull_request": {"number": 7, "base": {"sha": base}, "head": {"sha": head}}}
        write_files({"workflow.yml": workflow, "event.json": payload}, tmp_path)
        command = [
            *(tool("act"), event, "--json", "--platform=ubuntu-24.04=-self-hosted", "--no-cache-server"),
            *("--action-offline-mode", "--container-daemon-socket=-", f"--action-cache-path={tmp_path / 'act'}"),
            *(f"--workflows={tmp_path / 'workflow.yml'}", f"--eventpath={tmp_path / 'event.json'}"),
            f"--local-repository=acme/seatrial@main={tmp_path / 'action'}",
            f"--local-repository=actions/cache@v4={tmp_path / 'cache'}",
            *(
                f"--secret=GITHUB_TOKEN={TOKEN}",
                f"--env=GITHUB_API_URL={forge.url}",
                "--env=GITHUB_REPOSITORY=acme/fleet",
            ),
        ]
        environment = os.environ | {
            "ACT_DISABLE_VERSION_CHECK": "1",
            "HOME": str(home),
            "XDG_CONFIG_HOME": str(home),
            "XDG_CACHE_HOME": str(tool("act").parents[3]),
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            # Whatever tried to leave this machine would end here.
            **dict.fromkeys(["https_proxy", "HTTPS_PROXY"], forge.url),
        }
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
        result.events = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
        result.log = "\n".join(event["msg"] for event in result.events) + result.stderr
        assert cache_log.exists(), result.log
        result.cache = cache_log.read_text()
        assert not any(request.startswith("CONNECT") for request in forge.requests)
        return result

    return run


def test_the_action_keeps_one_comment_whose_commands_work_as_printed(act, repository, tmp_path):
    old = simple_crd(obj(size=INTEGER, colour=STRING, legacy=STRING))
    files = {"apps/basket.yaml": widget("basket"), "apps/crate.yaml": widget("crate") + "  legacy: kept\n"}
    repository.commit(files | {"infra/crd.yaml": old, "json.py": "raise SystemExit('imported')\n"})
    new = simple_crd(obj(size=INTEGER, color=STRING))
    repository.commit({"infra/crd.yaml": new, "seatrial.yaml": accepting("object-loses-field")})
    comments = [{"id": 0, "user": PERSON, "body": f"{MARKER} planted"}, {"id": 1, "user": BOT, "body": f"{MARKER} old"}]
    with serving(Forge, comments=comments) as forge:
        result = act("pull_request_target", forge)
    assert (result.returncode, "verdict=breaking" in result.log) == (1, True), result.log
    planted, comment = (one["body"] for one in comments)
    assert planted == f"{MARKER} planted"
    assert comment.startswith(f"{MARKER}\n\n**Do not merge: the CRDs of example.com erases values**"), comment
    by_hand, _, rest = comment.partition("**1 object converts by itself.**")
    assert ("**1 object needs a person.**" in by_hand, "crate" in by_hand, "basket" in by_hand) == (True, True, False)
    assert "adds the exception object-loses-field" in rest
    assert [one["content"].strip() for one in result.events if one.get("command") == "summary"][:1] == [
        comment.removeprefix(MARKER).strip()
    ]
    annotations = re.findall(r"::(error|warning) file=([^,]*),line=(\d+),title=([\w-]+)::", result.log)
    assert sorted(annotations) == [
        ("error", "apps/basket.yaml", "7", "object-loses-field"),
        ("error", "apps/crate.yaml", "8", "object-loses-field"),
        ("warning", "seatrial.yaml", "1", "settings-changed"),
    ]
    validate_report(json.loads((tmp_path / "report.json").read_text()))
    validate_sarif(json.loads((tmp_path / "report.sarif").read_text()))
    assert re.search(r"^save seatrial-programs-\S+-[0-9a-f]{40} .*/kubernetes-server/1\.", result.cache, re.MULTILINE)

    converted = shell(re.search(r"```sh\n(.*?)```", comment, re.DOTALL)[1])
    assert converted.returncode == 0, converted.stdout + converted.stderr
    assert Path("apps/basket.yaml").read_text() == widget("basket").replace("colour", "color")


def test_render_gets_no_token_and_its_job_writes_no_comment_and_no_cache(act, repository, tmp_path):
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "same"}}
    repository.commit({"manifest.txt": manifest, "input.txt": "1"})
    repository.commit({"input.txt": "2"})
    (tmp_path / "python").write_text(
        f'#!/bin/sh\n(env; echo "$@") >> {tmp_path / "given"}\nexec {sys.executable} "$@"\n'
    )
    (tmp_path / "python").chmod(0o755)
    with serving(Forge, comments=[]) as forge:
        inputs = {"render": "cat manifest.txt", "run-operator": "true", "python": str(tmp_path / "python")}
        result = act("pull_request", forge, **inputs)
    assert (result.returncode, "verdict=compatible" in result.log) == (0, True), result.log
    given = (tmp_path / "given").read_text()
    assert (TOKEN in given, " --run-operator --render=cat manifest.txt " in given) == (False, True)
    assert (forge.requests, re.findall(r"^\w+", result.cache, re.MULTILINE)) == ([], ["restore", "restore"])


def test_the_action_refuses_a_job_that_would_leak_a_token_or_check_nothing(repository):
    repository.commit({"a": "1"})
    repository.commit({"a": "2"})
    head = repository.git("rev-parse", "HEAD").decode().strip()

    def refusal(event, render=""):
        result = shell(ACTION["runs"]["steps"][0]["run"], GITHUB_EVENT_NAME=event, RENDER=render, HEAD_SHA=head)
        assert result.returncode == (2 if result.stdout else 0)
        return result.stdout

    assert refusal("pull_request", "make") == refusal("pull_request_target") == ""
    assert "this event has your secrets" in refusal("pull_request_target", "make")
    repository.git("config", "http.https://github.example/.extraheader", "AUTHORIZATION: basic made-up")
    assert "persist-credentials: false" in refusal("pull_request", "make")
    repository.git("checkout", "--quiet", "HEAD^")
    assert "nothing would be checked" in refusal("pull_request_target")


def test_the_guides_workflows_name_only_inputs_that_the_action_has():
    steps = [step for recipe in RECIPES for job in recipe.get("jobs", {}).values() for step in job["steps"]]
    given = {name for step in steps if "seatrial@" in step.get("uses", "") for name in step["with"]}
    assert {"fail-on", "render"} <= given <= set(ACTION["inputs"])


def test_the_gitlab_recipe_writes_its_reports_and_one_note(site, repository, tmp_path):
    repository.commit({"charts.yaml": source("HelmRepository", url=site.url), "release.yaml": helm_release()})
    line = int(repository.edit("release.yaml", "1.0.0", "9.0.0").partition(":")[2])
    job = next(recipe["seatrial"] for recipe in RECIPES if "seatrial" in recipe)
    with serving(Forge, comments=[]) as forge:
        variables = NO_SANDBOX | {"GITLAB_CI": "true", "GITLAB_TOKEN": TOKEN, "CI_API_V4_URL": f"{forge.url}/api/v4"}
        variables |= {"CI_PROJECT_ID": 3, "CI_MERGE_REQUEST_IID": 7, "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main"}
        repository.git("remote", "add", "origin", str(repository.root))
        results = [
            shell("\n".join(job[part]).replace("/tmp", str(tmp_path)), **variables)
            for part in ("script", "after_script")
        ]
    assert [one.returncode for one in results] == [1, 0], [one.stderr for one in results]
    [note] = forge.comments
    assert note["body"].startswith(f"{MARKER}\n\n**Review before you merge: widgets 1.0.0 → 9.0.0**")
    [issue] = json.loads(Path(job["artifacts"]["reports"]["codequality"]).read_text())
    assert issue["location"] == {"path": "release.yaml", "lines": {"begin": line}}
    assert issue["check_name"] in Path(job["artifacts"]["reports"]["junit"]).read_text()


def test_a_change_is_judged_by_the_settings_that_its_base_has_today(site, repository, tmp_path, monkeypatch):
    monkeypatch.setenv("SEATRIAL_BIN_DIR", NO_SANDBOX["SEATRIAL_BIN_DIR"])
    fleet = {"charts.yaml": source("HelmRepository", url=site.url), "release.yaml": helm_release()}
    repository.commit(fleet | {"seatrial.yaml": accepting("change-unchecked")})
    repository.git("branch", "lenient")
    repository.commit({"seatrial.yaml": SETTINGS})
    repository.git("checkout", "--quiet", "-b", "bump", "lenient")
    repository.edit("release.yaml", "1.0.0", "9.0.0")

    def checked(base, *flags):
        result = in_process("check", f"--changed-since={base}", "--fail-on=unverified", "--output=json", *flags)
        return result.returncode, {one["rule"]: one["message"] for one in result.json()["findings"]}

    assert checked("lenient") == (0, {})
    assert list(checked("main")[1]) == ["change-unchecked"]
    write_files({"seatrial.yaml": SETTINGS | {"ignore": ["**"], "mirrors": {site.url: f"{site.url}/other"}}})
    status, findings = checked("main")
    assert (status, "/other" in findings["change-unchecked"]) == (1, False)
    assert re.search(r"adds mirrors .*; adds ignore \*\*; removes the exception", findings["settings-changed"])

    # A file outside the repository is the job's own, but not if the change links to it.
    Path("seatrial.yaml").unlink()
    write_files({"own.yaml": accepting("change-unchecked")}, tmp_path)
    assert checked("main", f"--settings={tmp_path / 'own.yaml'}") == (0, {})
    Path("seatrial.yaml").symlink_to(tmp_path / "own.yaml")
    assert checked("main", "--settings=seatrial.yaml")[0] == 1


def test_a_change_can_repair_settings_that_cannot_be_read(repository):
    repository.commit({"seatrial.yaml": SETTINGS | {"exeptions": []}})
    assert in_process("check", "--changed-since=HEAD").returncode == 2
    write_files({"seatrial.yaml": SETTINGS})
    result = in_process("check", "--changed-since=HEAD", "--output=json")
    assert (result.returncode, [one["rule"] for one in result.json()["findings"]]) == (0, ["settings-changed"])
