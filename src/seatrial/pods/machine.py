"""What this machine needs to run an image, and what to do where it lacks that."""

import platform
import shutil
import subprocess
from pathlib import Path

from seatrial.model.progress import Progress
from seatrial.model.text import shorten
from seatrial.pods.status import CannotRunError
from seatrial.programs import conda

# This gives an image's name for each architecture.
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Each is a setting of the kernel, the value with which it refuses user namespaces, and one that allows them.
_SWITCHES = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)
_IN_A_CONTAINER = (
    "Run Seatrial on Linux 5.14 or later, outside a container. Or start its container with `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)


def require_linux() -> None:
    if platform.system() != "Linux" or platform.machine() not in ARCHITECTURES:
        raise CannotRunError(
            f"an image can be confined only on Linux on amd64 or arm64, and this is {platform.system()} "
            f"on {platform.machine()}",
            "Run this on Linux, such as in CI or in a virtual machine.",
        )


def installed_bwrap() -> Path | None:
    """Returns the one on PATH, or else the one in the cache. Ubuntu 22.04's is older than 0.8, and will not do."""
    found = shutil.which("bwrap")
    if found and b"--disable-userns" in subprocess.run([found, "--help"], capture_output=True).stdout:
        return Path(found).resolve()
    return next(((folder / "bwrap").resolve() for folder in conda.cached_versions("bubblewrap").values()), None)


async def find_bwrap(progress: Progress) -> Path:
    require_linux()
    try:
        return installed_bwrap() or (await conda.cached_program("bwrap", "bubblewrap", progress)).resolve()
    except conda.DownloadError as error:
        raise CannotRunError(str(error), "Install bubblewrap 0.8 or later with your package manager.") from None


async def find_crane(progress: Progress) -> Path:
    try:
        return await conda.find_program("crane", "crane", progress)
    except conda.DownloadError as error:
        raise CannotRunError(str(error), "Install crane, which pulls the images.") from None


def refusing_setting(settings: Path = Path("/proc/sys")) -> CannotRunError | None:
    for name, refusing, allowing in _SWITCHES:
        path = settings / name.replace(".", "/")
        if path.exists() and path.read_text().strip() == refusing:
            return CannotRunError(
                f"this machine refuses user namespaces ({name} is {refusing}), and no image is run without them",
                f"Allow them: sudo sysctl -w {name}={allowing}",
            )
    return None


def refusal(said: str) -> CannotRunError:
    """Explains why a pod's namespaces could not be made, from what bubblewrap said."""
    cause = shorten(said.strip().rpartition("\n")[2], 200)
    if "libcap.so" in cause:
        return CannotRunError("bubblewrap needs libcap", "Install bubblewrap 0.8 or later with your package manager.")
    reason = f"this machine refuses the user namespaces that confine an image ({cause})"
    return refusing_setting() or CannotRunError(reason, _IN_A_CONTAINER)
