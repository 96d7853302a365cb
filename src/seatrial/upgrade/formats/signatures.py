"""Approvals are plain SSH signatures of the plan's bytes, so that `ssh-keygen -Y verify` alone can check one.

Such a signature has no time. So in format 2 a line of JSON follows it, which gives the time, and then a signature of
that line by the same key. ssh-keygen reads no further than the first signature.
"""

import base64
import contextlib
import glob
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from seatrial.model.document import digest_of
from seatrial.model.durable import write_atomically
from seatrial.model.errors import SeatrialError
from seatrial.model.reading import read_file
from seatrial.model.text import shorten
from seatrial.programs.scratch import private_folder

# It is the same for every format of the plan, since users' allowed_signers files may name it.
NAMESPACE = "plan-v1@seatrial.dev"
_FINGERPRINT = re.compile(r"SHA256:[A-Za-z0-9+/]{43}")
_END = b"-----END SSH SIGNATURE-----\n"


class _SigningTime(BaseModel):
    format: Literal[2]
    kind: Literal["SigningTime"]
    plan: str
    time: AwareDatetime


@dataclass(frozen=True)
class Signature:
    """It is of the plan's bytes. Nothing is known yet about whose key made it."""

    key: str
    file: Path
    # This is the time on the signer's clock. Format 1, and ssh-keygen by itself, give none.
    made: datetime | None


@dataclass(frozen=True)
class Approval:
    signer: str
    signature: Signature


@dataclass(frozen=True)
class Trust:
    allowed_signers: Path
    revoked_keys: Path | None = None

    @property
    def flags(self) -> list[str]:
        revoked = ["--revoked-keys", str(self.revoked_keys.absolute())] if self.revoked_keys else []
        return ["--allowed-signers", str(self.allowed_signers.absolute()), *revoked]


def sign(content: bytes, plan: Path, key: Path) -> Signature:
    """Writes the signature beside the plan, in a file that is named for the key."""
    now = datetime.now(UTC).replace(microsecond=0)
    line = _SigningTime(format=2, kind="SigningTime", plan=digest_of(content), time=now).model_dump_json().encode()
    with private_folder() as folder:
        (folder / "plan").write_bytes(content)
        (folder / "time").write_bytes(line)
        # One call signs both, so that it asks for a passphrase only once.
        signed = _ssh_keygen(b"", "sign", "-q", "-f", key.absolute(), folder / "plan", folder / "time")
        if signed.returncode:
            cause = shorten(signed.stderr.decode(errors="replace").strip(), 400)
            raise SeatrialError(f"could not sign with {key}: {cause}")
        fingerprint = _key_of(_ssh_keygen(content, "check-novalidate", "-s", folder / "plan.sig"))
        whole = (folder / "plan.sig").read_bytes() + line + b"\n" + (folder / "time.sig").read_bytes()
    name = base64.b64decode(fingerprint.removeprefix("SHA256:") + "=").hex()[:16]
    file = plan.with_name(f"{plan.name}.{name}.sig")
    write_atomically(file, whole, 0o644)
    return Signature(fingerprint, file, now)


def signature_files(plan: Path) -> list[Path]:
    return sorted(path for path in plan.parent.glob(f"{glob.escape(plan.name)}*.sig") if path.is_file())


def read_signatures(content: bytes, files: Sequence[Path]) -> list[Signature]:
    """Skips a file that is no signature of these bytes."""
    found = []
    for file in files:
        of_plan, of_time = _parts(file)
        if key := _signing_key(content, of_plan):
            found.append(Signature(key, file, _signing_time(content, key, of_time)))
    return found


def approvals(
    content: bytes, signers: Sequence[str], signatures: Sequence[Signature], trust: Trust, when: datetime | None = None
) -> list[Approval]:
    """Returns each pair of a signer and a signature that counts for them. Keys must be valid at the time `when`."""
    flags: list[str | Path] = ["-r", trust.revoked_keys.absolute()] if trust.revoked_keys else []
    flags += [f"-Overify-time={when.astimezone(UTC):%Y%m%d%H%M%S}Z"] if when else []
    found = []
    with private_folder() as folder:
        # ssh-keygen would take a byte order mark or a carriage return as part of a name or a key.
        (folder / "signers").write_text("".join(f"{line}\n" for line in read_file(trust.allowed_signers).splitlines()))
        for signature in signatures:
            (folder / "signature").write_bytes(_parts(signature.file)[0])
            for signer in signers:
                verified = _ssh_keygen(
                    content, "verify", *flags, "-f", folder / "signers", "-I", signer, "-s", folder / "signature"
                )
                if verified.returncode == 0 and _key_of(verified) == signature.key:
                    found.append(Approval(signer, signature))
    return found


def _parts(file: Path) -> tuple[bytes, bytes]:
    first, end, rest = file.read_bytes().replace(b"\r\n", b"\n").partition(_END)
    return first + end, rest


def _signing_key(content: bytes, signature: bytes) -> str | None:
    with private_folder() as folder:
        (folder / "signature").write_bytes(signature)
        result = _ssh_keygen(content, "check-novalidate", "-s", folder / "signature")
    return None if result.returncode else _key_of(result)


def _signing_time(content: bytes, key: str, part: bytes) -> datetime | None:
    line, _, signature = part.partition(b"\n")
    with contextlib.suppress(ValidationError):
        stated = _SigningTime.model_validate_json(line)
        if stated.plan == digest_of(content) and _signing_key(line, signature) == key:
            return stated.time
    return None


def _ssh_keygen(content: bytes, action: str, *flags: str | Path) -> subprocess.CompletedProcess[bytes]:
    program = shutil.which("ssh-keygen")
    if program is None:
        raise SeatrialError("ssh-keygen is not on PATH; install OpenSSH 8.9 or later")
    command = [program, "-Y", action, "-n", NAMESPACE, *map(str, flags)]
    return subprocess.run(command, input=content, capture_output=True)


def _key_of(result: subprocess.CompletedProcess[bytes]) -> str:
    fingerprints = _FINGERPRINT.findall(result.stdout.decode(errors="replace"))
    if result.returncode or not fingerprints:
        raise SeatrialError("ssh-keygen did not name the key of a signature; install OpenSSH 8.9 or later")
    return str(fingerprints[-1])
