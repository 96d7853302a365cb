import asyncio
import io
import json
import tarfile

import pytest

from seatrial.model.progress import Progress
from seatrial.pods.images import Image, ImageStore, mirrored_image, unpack
from seatrial.pods.status import CannotRunError
from tests.support.images import crane, layer, running_registry


def archive(*members):
    """Each member is a name, a type, and its content or the target of its link."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, kind, value in members:
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, 0o4555
            if kind == tarfile.REGTYPE:
                member.size = len(value)
            else:
                member.linkname = value
            tar.addfile(member, io.BytesIO(value) if member.size else None)
    packed.seek(0)
    return packed


def test_unpacking_writes_nothing_outside_its_folder(tmp_path):
    outside, root = tmp_path / "outside", tmp_path / "root"
    outside.mkdir()
    (outside / "private").write_text("kept")
    hostile = archive(
        ("../outside/climbed", tarfile.REGTYPE, b"x"),
        (f"{outside}/absolute", tarfile.REGTYPE, b"x"),
        ("folder", tarfile.SYMTYPE, str(outside)),
        ("folder/through", tarfile.REGTYPE, b"x"),
        ("folder/link", tarfile.SYMTYPE, "x"),
        ("file", tarfile.SYMTYPE, str(outside / "private")),
        ("file", tarfile.REGTYPE, b"x"),
        ("hard", tarfile.LNKTYPE, "../outside/private"),
        ("way", tarfile.SYMTYPE, "../outside"),
        ("harder", tarfile.LNKTYPE, "way/private"),
        ("device", tarfile.CHRTYPE, ""),
        ("early", tarfile.LNKTYPE, "bin/program"),
        ("bin", tarfile.DIRTYPE, ""),
        ("bin/program", tarfile.REGTYPE, b"code"),
    )

    unpack(hostile, root, "image")

    assert [(path.name, path.read_text(), path.stat().st_nlink) for path in outside.iterdir()] == [
        ("private", "kept", 1)
    ]
    assert not {"hard", "harder", "device"} & {path.name for path in root.iterdir()}
    assert ((root / "early").read_text(), (root / "bin/program").stat().st_mode & 0o7777) == ("code", 0o755)


def test_an_image_past_the_limit_is_refused_before_it_is_written(tmp_path):
    with pytest.raises(CannotRunError, match="image unpacks to more than the limit"):
        unpack(archive(("big", tarfile.REGTYPE, bytes(2000))), tmp_path / "root", "image", largest=1000)
    assert not (tmp_path / "root/big").exists()


def test_links_are_followed_inside_the_image(tmp_path):
    links = {"var/run": "/run", "up": "../../..", "near": "var/run/../etc", "loop": "loop"}
    unpack(archive(*((name, tarfile.SYMTYPE, target) for name, target in links.items())), tmp_path / "root", "image")
    image = Image("", tmp_path / "root", {})
    assert [image.resolve(path) for path in ("/var/run/x", "/up/etc", "near", "//a/../..")] == [
        "/run/x",
        "/etc",
        "/etc",
        "/",
    ]
    assert image.table("/up/etc/passwd") == []
    with pytest.raises(CannotRunError, match="loop"):
        image.resolve("/loop")


@pytest.mark.parametrize(
    ("reference", "source"),
    [
        ("quay.io/acme/operator:v1", "mirror.example.com/quay/acme/operator:v1"),
        ("busybox:1", "mirror.example.com/hub/library/busybox:1"),
        ("acme/operator", "mirror.example.com/hub/acme/operator"),
        ("localhost/operator", "localhost/operator"),
        ("ghcr.io/acme/operator", "ghcr.io/acme/operator"),
    ],
)
def test_mirrors(reference, source):
    mirrors = {"quay.io": "https://mirror.example.com/quay", "docker.io": "mirror.example.com/hub"}
    assert mirrored_image(reference, mirrors) == source


def test_it_pulls_with_the_users_login_and_keeps_the_image_by_digest(tmp_path, monkeypatch):
    def pull(reference):
        return asyncio.run(ImageStore({}, Progress()).pull(reference))

    monkeypatch.setenv("PATH", str(crane().parent))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "none"))
    with running_registry(tmp_path / "registry", is_private=True) as registry:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        reference = registry.push("app:1", {"/kept": b"1", "/removed": b"1"}, ["/kept"])
        (tmp_path / "second.tgz").write_bytes(layer({"/kept": b"2", "/.wh.removed": b""}))
        registry.crane("append", "-b", reference, "-f", tmp_path / "second.tgz", "-t", reference)
        with pytest.raises(CannotRunError, match=r"could not pull .*app:1: .*UNAUTHORIZED") as refused:
            pull(reference)
        assert "docker login" in refused.value.fix

        monkeypatch.setenv("DOCKER_CONFIG", str(registry.logins))
        image = pull(reference)
        assert {path.name: path.read_bytes() for path in image.root.iterdir()} == {"kept": b"2"}
        assert image.config["Entrypoint"] == ["/kept"]
        downloads = (registry.folder / "log").read_text().count('"GET /v2/app/blobs')
        assert pull(reference) == image
        assert (registry.folder / "log").read_text().count('"GET /v2/app/blobs') == downloads > 0
        assert pull(registry.push("app:1", {"/moved": b""})).root != image.root

        with pytest.raises(CannotRunError, match="is built for s390x"):
            pull(registry.push("app:other", {"/x": b""}, architecture="s390x"))
        with pytest.raises(CannotRunError, match="is not the name of an image"):
            pull("--help")
        damaged = registry.push("app:damaged", {"/x": b"damaged"})
        digest = json.loads(registry.crane("manifest", damaged))["layers"][0]["digest"].removeprefix("sha256:")
        next(registry.folder.glob(f"data/**/blobs/**/{digest}/data")).write_bytes(layer({"/x": b"another"}))
        with pytest.raises(CannotRunError, match="could not pull"):
            pull(damaged)
        assert len(list((tmp_path / "seatrial/images").glob("*/"))) == 2
    assert pull(f"{reference}@{image.digest}") == image
