"""Holds `seatrial check` against the real Helm on a separate server, for each two neighbouring versions of a chart.

    python -m benchmarks.compare_with_helm FOLDER [--helm 3] [--only NAME] [--keep DIR]

FOLDER has packaged charts, as NAME-VERSION.tgz. A file NAME.values.yaml gives the values of a chart.
"""

import argparse
import itertools
import json
import re
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from benchmarks.plain_helm import NAMESPACE, RELEASE, Outcome, outcome_of
from tests.support.command import seatrial
from tests.support.tools import tool

_CRD = "CustomResourceDefinition"
_HOLD_DATA = {_CRD, "Namespace", "PersistentVolumeClaim", "PersistentVolume"}


def pairs_in(folder):
    charts = defaultdict(list)
    for file in folder.glob("*.tgz"):
        if match := re.fullmatch(r"(.+?)-v?([0-9]+)\.([0-9]+)\.([0-9]+)\.tgz", file.name):
            charts[match[1]].append((tuple(map(int, match.groups()[1:])), file.absolute()))
    for name, versions in sorted(charts.items()):
        for (_, old), (_, new) in itertools.pairwise(sorted(versions)):
            yield name, old, new


def disagreements(plain, report):
    """Each is a miss or a false alarm of `check`."""
    (release,) = report["releases"]
    findings = [one for one in report["findings"] if one["severity"] == "error"]
    fails = any(one["rule"] == "release-upgrade-fails" for one in findings)
    if fails != bool(plain.upgrade):
        yield f"check says that it {'fails' if fails else 'works'}, and Helm says: {plain.upgrade or 'done'}"
    if release["rollsBack"] is not None and release["rollsBack"] == bool(plain.rollback):
        yield f"check says rollsBack: {release['rollsBack']}, and Helm says: {plain.rollback or 'done'}"
    # A failed upgrade stops before it deletes, while `check` also says what it would do once it works.
    if plain.upgrade:
        return
    if plain.rollback and report["rollback"]["possible"]:
        yield f"check sees a way back, and Helm says: {plain.rollback}"
    said = {key: {(one["kind"], one["name"]) for one in release[key]} for key in ("added", "changed", "removed")}
    real = {key: set(map(tuple, getattr(plain, key))) for key in ("added", "written", "removed")}
    for key in ("added", "removed"):
        if said[key] != real[key]:
            yield f"{key}: only check has {sorted(said[key] - real[key])}, only Helm {sorted(real[key] - said[key])}"
    if unwritten := said["changed"] - real["written"]:
        yield f"check calls these changed, and Helm did not write them: {sorted(unwritten)}"
    deleted = {(_CRD, one["crd"]) for one in findings if one["rule"] == "helm-deletes-crd"}
    deleted |= {
        (one["object"]["kind"], one["object"]["name"]) for one in findings if one["rule"] == "release-deletes-data"
    }
    if deleted != (lost := {key for key in real["removed"] if key[0] in _HOLD_DATA or key in deleted}):
        yield f"data: check says that {sorted(deleted)} go, and Helm deleted {sorted(lost)}"


def describe(plain):
    data = [name for kind, name in plain.removed if kind in _HOLD_DATA]
    parts = ["the upgrade fails" if plain.upgrade else "the upgrade works"]
    parts += [f"it deletes {', '.join(data)}"] if data else []
    return "; ".join([*parts, "the rollback fails" if plain.rollback else "the rollback works"])


def compare(old, new, values, options):
    """Helm's side does not depend on Seatrial, so what --keep holds of it is used again."""
    kept = options.keep and options.keep / f"{new.stem}.helm{options.helm}.json"
    if kept and kept.exists():
        plain = Outcome(**json.loads(kept.read_text()))
    else:
        plain = outcome_of(old, new, options.helm, values)
    if kept:
        kept.write_text(json.dumps(asdict(plain), indent=1))
    if plain.install:
        print(f"skipped   {old.stem}: Helm cannot install it: {plain.install}", flush=True)
        return None
    flags = [f"--release={NAMESPACE}/{RELEASE}", *([f"--values={values}"] if values else [])]
    flags += [f"--write=text={options.keep / new.stem}.check{options.helm}.txt"] if options.keep else []
    path = f"{tool('helm', options.helm).parent}:/usr/bin:/bin"
    result = seatrial("check", f"helm:{old}", f"helm:{new}", *flags, "-o", "json", env={"PATH": path}, timeout=1800)
    faults = [result.stderr.strip()] if result.returncode == 2 else list(disagreements(plain, result.json()))
    print(f"{'DIFFERS' if faults else 'agrees':<9} {old.stem} to {new.stem}: {describe(plain)}", flush=True)
    for fault in faults:
        print(f"    {fault}", flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--helm", type=int, choices=[3, 4], default=4)
    parser.add_argument("--only", action="append", help="a chart's name")
    parser.add_argument("--keep", type=Path, help="a folder for what each side said")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    results = []
    for name, old, new in pairs_in(options.folder):
        values = (options.folder / f"{name}.values.yaml").absolute()
        if not options.only or name in options.only:
            results.append(compare(old, new, values if values.exists() else None, options))
    print(f"{results.count(True)} pairs agree, {results.count(False)} differ, and {results.count(None)} were skipped.")
    sys.exit(int(False in results or True not in results))


if __name__ == "__main__":
    main()
