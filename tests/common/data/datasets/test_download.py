import hashlib
import io
import socket
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fedflock_common.data.datasets import DATASETS, download, fetch, http
from fedflock_common.data.datasets.catalog import DatasetInfo
from fedflock_common.data.datasets.download import Download
from fedflock_common.errors import InputError

CONTENT = bytes(range(256)) * 1000
MD5 = hashlib.md5(CONTENT).hexdigest()
PIECE = 1 << 16


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if (body := self.server.files.get(self.path)) is None:
            self.send_error(404)
            return
        self.server.headers.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.resumes else 0
        if fault == "busy" or start >= len(body):
            self.send_error(503 if fault else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", (self.server.claimed or len(body)) - start)
        self.send_header("ETag", '"first"')
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        self.wfile.write(body[start : start + PIECE] if fault == "drop" else body[start:])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(http, "_FIRST_WAIT_S", 0)


@pytest.fixture
def site(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.asked, server.claimed = {}, [], None
        server.headers, server.faults, server.resumes = [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.monkeypatch = monkeypatch
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish(site, files, downloads):
    """Add a dataset named `set` to the catalog."""
    site.monkeypatch.setitem(DATASETS, "set", DatasetInfo((1,), 2, None, files))
    site.monkeypatch.setattr(download, "list_downloads", lambda name: downloads)
    return "set"


def plain(site, *names):
    site.files.update({f"/{name}": CONTENT for name in names})
    downloads = [Download(f"{site.url}/{name}", f"raw/{name}", MD5) for name in names]
    return publish(site, tuple(d.path for d in downloads), downloads)


def archived(site, name, body):
    site.files[f"/{name}"] = body
    return publish(site, ("set/a",), [Download(f"{site.url}/{name}", name)])


def zipped(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, body in files.items():
            archive.writestr(name, body)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, body in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))
    return buffer.getvalue()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_only_what_is_missing_is_downloaded(site, tmp_path, capsys):
    name = plain(site, "a", "b")
    fetch(name, tmp_path)
    assert f"downloading {site.url}/a" in capsys.readouterr().err
    (tmp_path / "raw/b").unlink()
    for _ in range(2):
        fetch(name, tmp_path)
    assert contents(tmp_path) == {"raw/a": CONTENT, "raw/b": CONTENT}
    assert site.asked == ["/a", "/b", "/b"]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_download_names_fedflock_and_outlasts_faults(site, tmp_path, resumes):
    site.faults, site.resumes = ["busy", "drop", "drop"], resumes
    fetch(plain(site, "a"), tmp_path)
    assert contents(tmp_path) == {"raw/a": CONTENT}
    assert all(each["User-Agent"].startswith("fedflock/") for each in site.headers)
    last = f"bytes={(2 if resumes else 1) * PIECE}-"
    assert [each["Range"] for each in site.headers] == [None, None, f"bytes={PIECE}-", last]
    assert site.headers[-1]["If-Range"] == '"first"'


@pytest.mark.parametrize("left", [None, b"stale" * 100, CONTENT + b"more"], ids=range(3))
def test_the_next_command_continues_a_download_unless_its_start_is_wrong(site, tmp_path, left):
    name, site.faults = plain(site, "a"), ["drop", *["busy"] * http._ATTEMPTS]
    with pytest.raises(InputError, match="503"):
        fetch(name, tmp_path)
    if left:
        (tmp_path / f".{MD5}.download").write_bytes(left)
    site.headers.clear()
    fetch(name, tmp_path)
    assert contents(tmp_path) == {"raw/a": CONTENT}
    ranges = [f"bytes={len(left)}-", None] if left else [f"bytes={PIECE}-"]
    assert [each["Range"] for each in site.headers] == ranges


def test_a_missing_file_is_asked_for_once(site, tmp_path):
    name = plain(site, "a")
    site.files.clear()
    with pytest.raises(InputError, match="404"):
        fetch(name, tmp_path)
    assert site.asked == ["/a"]


def test_tiny_imagenet_has_a_checksum():
    assert download.list_downloads("tiny-imagenet")[0].md5 == "90528d7ca1a48142e341f4ef8d21d0de"


def test_a_terminal_gets_a_progress_bar(site, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fetch(plain(site, "a"), tmp_path)
    assert "100%" in capsys.readouterr().err


def test_a_filled_folder_is_not_written_to(site, tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a").write_bytes(b"the user's own")
    fetch(plain(site, "a"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]
    assert site.asked == []


def test_devices_that_start_together_download_once(site, tmp_path):
    name = plain(site, "a", "b")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: fetch(name, tmp_path), range(4)))
    assert site.asked == ["/a", "/b"]


@pytest.mark.parametrize(
    ("body", "claimed", "message"),
    [
        (None, None, "Not Found"),
        (b"<html>Sign in to this network</html>", None, f"MD5 [0-9a-f]+, not {MD5}"),
        (CONTENT[:1000], len(CONTENT), "1000 bytes read"),
    ],
    ids=["missing", "other content", "cut short"],
)
def test_a_failed_download_leaves_nothing_and_can_be_tried_again(
    site, tmp_path, body, claimed, message
):
    name = plain(site, "a")
    site.files["/a"], site.claimed = body, claimed
    with pytest.raises(InputError, match=message):
        fetch(name, tmp_path)
    assert contents(tmp_path) == {}
    site.files["/a"], site.claimed = CONTENT, None
    fetch(name, tmp_path)
    assert contents(tmp_path) == {"raw/a": CONTENT}


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("set.zip", CONTENT),
        ("set.zip", zipped({"set/a": CONTENT}, zipfile.ZIP_DEFLATED)),
        ("set.tar.gz", tarred({"set/a": CONTENT})),
    ],
    ids=["download", "content of a zip", "content of a tar"],
)
def test_what_exceeds_the_size_limit_is_refused(site, tmp_path, monkeypatch, name, body):
    monkeypatch.setattr(download, "_MAX_BYTES", len(CONTENT) // 2)
    with pytest.raises(InputError, match="larger than"):
        fetch(archived(site, name, body), tmp_path)
    assert contents(tmp_path) == {}


def test_a_download_can_be_read_by_other_users(site, tmp_path):
    fetch(plain(site, "a"), tmp_path)
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "raw/a").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_what_a_killed_download_left_is_cleared(site, tmp_path):
    (tmp_path / ".set.partial").mkdir()
    (tmp_path / ".set.partial/a").write_bytes(CONTENT[:10])
    fetch(plain(site, "a"), tmp_path)
    assert contents(tmp_path) == {"raw/a": CONTENT}


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("set.zip", zipped({"set/a": CONTENT, "__MACOSX/a": b""})),
        ("set.tar.gz", tarred({"set/a": CONTENT})),
        ("wrapper.zip", zipped({"set.zip": zipped({"set/a": CONTENT}), "set.names": b""})),
    ],
    ids=["zip", "tar", "zip in a zip"],
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_archive_is_unpacked(site, tmp_path, name, body, by_hand):
    saved = {name: body} if by_hand else {}
    if by_hand:
        (tmp_path / name).write_bytes(body)
    fetch(archived(site, name, body), tmp_path)
    assert contents(tmp_path) == {"set/a": CONTENT} | saved
    assert len(site.asked) == (not by_hand)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("set.zip", b"<html>", "not a zip file"),
        ("set.zip", zipped({"other/a": b""}), "no folder 'set'"),
        ("set.tar.gz", tarred({"set/a": CONTENT})[:200], "cannot unpack"),
        ("set.tar.gz", tarred({"set/a": b"", "../../outside": b""}), "outside the destination"),
    ],
    ids=["no archive", "other folder", "cut short", "escaping"],
)
def test_a_bad_archive_leaves_nothing(site, tmp_path, name, body, message):
    with pytest.raises(InputError, match=message):
        fetch(archived(site, name, body), tmp_path / "data")
    assert contents(tmp_path) == {}


def test_a_tar_gives_only_its_plain_files_and_needs_no_extraction_filter(
    site, tmp_path, monkeypatch
):
    def extractall(self, path=".", members=None, *, numeric_owner=False):
        """As Python 3.11.2 declares it."""

    monkeypatch.setattr(tarfile.TarFile, "extractall", extractall)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        link, file = tarfile.TarInfo("set/link"), tarfile.TarInfo("set/a")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, "a", len(CONTENT)
        archive.addfile(link)
        archive.addfile(file, io.BytesIO(CONTENT))
    fetch(archived(site, "set.tar.gz", buffer.getvalue()), tmp_path)
    assert contents(tmp_path) == {"set/a": CONTENT}


def test_a_folder_that_lacks_a_file_is_not_overwritten(site, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/notes").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"set/a is missing: restore it, or delete .*set to"):
        fetch(archived(site, "set.zip", zipped({"set/a": CONTENT})), tmp_path)
    assert contents(tmp_path) == {"set/notes": b"mine"}


@pytest.mark.parametrize("name", [name for name, info in DATASETS.items() if info.downloads])
@pytest.mark.slow
def test_offline_the_error_says_which_file_to_put_where(name, tmp_path, monkeypatch):
    with socket.socket() as closed:  # Bound and not listening, so it refuses.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        local = [d._replace(url=f"{url}/{d.path}") for d in download.list_downloads(name)]
        monkeypatch.setattr(download, "list_downloads", lambda name: local)
        with pytest.raises(InputError, match=f"cannot download {name} .*refused") as error:
            fetch(name, tmp_path)
    for each in local:
        assert f"get {each.url}\n  and save it as {tmp_path / each.path}" in str(error.value)
        assert each.path in DATASETS[name].files or each.path.endswith((".zip", ".tar.gz"))
