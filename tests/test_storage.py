import errno
import os
import signal
import stat
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ccn_tasks import storage
from ccn_tasks.data.files.writing import table_writer, write_table
from ccn_tasks.errors import SetupError

SCORES = pd.DataFrame({"id": ["a"], "decision": [1], "supported": [True]})


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def bucket(tmp_path):
    return f"memory://{tmp_path.name}"


@pytest.mark.parametrize(("given", "made"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o777, 0o644)])
def test_what_is_made_from_a_file_is_no_more_open(given, made, tmp_path):
    (source := tmp_path / "cohort.csv").write_text("a,b\n1,2\n")
    source.chmod(given)
    write_table(SCORES, tmp_path / "replaced.csv")
    with storage.snapshot(source) as copy:
        storage.copy(copy, tmp_path / "copy.csv")
        write_table(SCORES, tmp_path / "scores.csv", copy)
    write_table(SCORES, tmp_path / "replaced.csv", source)
    storage.write_text(tmp_path / "reason.txt", "why", source=source)
    assert {mode(path) for path in tmp_path.iterdir() if path != source} == {made}


@pytest.mark.parametrize("remote", [False, True])
def test_a_folder_is_copied_and_hashed_like_a_file(remote, tmp_path, bucket):
    for name in ("t=0/a.parquet", "t=1/a.parquet", ".hidden"):
        storage.write_text(tmp_path / "parts" / name, name)
    before = storage.digest(tmp_path / "parts")
    storage.copy(tmp_path / "parts", place := f"{bucket if remote else tmp_path}/[copy]")
    with storage.snapshot(place) as copy:
        storage.remove(place)
        assert (copy.name, storage.digest(copy)) == ("[copy]", before)
        assert not storage.exists(f"{place}/t=0/a.parquet")
    (tmp_path / "parts" / "t=1").rename(tmp_path / "parts" / "t=2")
    assert storage.digest(tmp_path / "parts") != before


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the next run clears what a kill leaves")
def test_a_kill_leaves_no_rows_in_the_temporary_folder(tmp_path, monkeypatch):
    (source := tmp_path / "cohort.csv").write_text("secret")
    (temporary := tmp_path / "tmp").mkdir()
    script = f"""
import os
from ccn_tasks import storage
with storage.snapshot({str(source)!r}) as copy, storage.atomic_file("memory://b/scores.csv") as scores:
    scores.write_text(copy.read_text())
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(temporary)})
    assert done.returncode == -signal.SIGKILL
    assert [path for path in temporary.rglob("*") if path.is_file()] == []
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with storage.snapshot(source):
        pass
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("cache", ["filecache", "simplecache", "blockcache"])
def test_an_output_behind_a_cache_reaches_its_target(cache, bucket, tmp_path):
    for text in ("old", "new"):
        storage.write_text(f"{cache}::{bucket}/a.txt", text)
        assert storage.read_bytes(f"{cache}::{bucket}/a.txt") == storage.read_bytes(f"{bucket}/a.txt") == text.encode()
    storage.write_text(f"{cache}::{tmp_path}/a.txt", "local")
    assert (tmp_path / "a.txt").read_text() == "local"


@pytest.mark.parametrize("remote", [False, True])
def test_the_first_exclusive_writer_wins(remote, bucket, tmp_path):
    storage.write_text(path := f"{bucket if remote else tmp_path}/a.json", "first", exclusive=True)
    with pytest.raises(FileExistsError):
        storage.write_text(path, "second", exclusive=True)
    assert storage.read_bytes(path) == b"first"


class TerseS3(BaseHTTPRequestHandler):
    """Refuses a second write with 412, and does not say which condition failed."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["If-None-Match"] == "*" and self.path in self.server.files:
            return self.reply(412, b"<Error><Code>PreconditionFailed</Code><Message>No</Message></Error>")
        self.server.files[self.path] = content
        self.reply(200)

    def do_DELETE(self):
        del self.server.files[self.path]
        self.reply(204)

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_first_writer_wins_on_an_s3_server_that_names_no_condition(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), TerseS3) as server:
        server.files = {}
        options = {"endpoint_url": f"http://127.0.0.1:{server.server_port}", "key": "test", "secret": "test"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            storage.write_text("s3://terse/a.json", "first", exclusive=True)
            with pytest.raises(FileExistsError):
                storage.write_text("s3://terse/a.json", "second", exclusive=True)
        finally:
            server.shutdown()
    assert server.files == {"/terse/a.json": b"first"}


@pytest.mark.parametrize("scheme", ["abfs", "abfss", "az", "gs", "gcs", "s3a"])
def test_an_object_stores_listing_is_never_stale(scheme, bucket, monkeypatch):
    class Caching(MemoryFileSystem):
        """Keeps its listings in fsspec's cache, as adlfs, gcsfs and s3fs do."""

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(f"{scheme}://"))

        def ls(self, path, detail=True):
            self.dircache[path] = names = self.dircache.get(path) or super().ls(path, detail)
            return names

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, Caching)
    for count in (1, 2):
        storage.write_text(f"{bucket}/{count}.json", "by another process")
        assert len(storage.names_in(bucket.replace("memory", scheme))) == count


def test_a_lost_connection_never_leaves_a_part_out_of_a_copy(bucket, monkeypatch):
    for name in ("a", "b"):
        storage.write_text(f"{bucket}/{name}.parquet", name)
    # On any error, fsspec's `isfile` says no.
    monkeypatch.setattr(MemoryFileSystem, "isfile", lambda self, path: path.endswith("a.parquet"))
    with storage.snapshot(bucket) as copy:
        assert [file.read_text() for file in storage.files_in(copy)] == ["a", "b"]


def test_a_file_system_that_cannot_create_exclusively_is_refused(bucket, tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    memory = type(fsspec.filesystem("memory"))
    pipe = memory.pipe_file
    monkeypatch.setattr(memory, "pipe_file", lambda self, path, value, mode: pipe(self, path, value))
    monkeypatch.setattr(os, "link", no_links)
    for folder in (tmp_path, bucket, f"dir://store::{bucket}"):
        with pytest.raises(SetupError, match="only one writer"):
            storage.write_text(f"{folder}/a.json", "first", exclusive=True)
        assert not storage.exists(f"{folder}/a.json")


def test_an_output_replaces_only_its_own_kind(tmp_path):
    for name in ("people.csv", "model.onnx", "decision.onnx"):
        (tmp_path / name).write_bytes("town,age\nOrléans,1\n".encode("cp1252"))
    storage.write_json(tmp_path / "manifest.json", {"files": {"model.onnx": "hash"}})
    (tmp_path / "link.onnx").symlink_to(tmp_path / "people.csv")
    for name in ("people.csv", "model.onnx", "manifest.json", "link.onnx"):
        with pytest.raises(SetupError, match="would replace"):
            storage.check_output(tmp_path / name, ".onnx")
    for name in ("decision.onnx", "new.bin"):
        storage.check_output(tmp_path / name, ".onnx")
    with pytest.raises(SetupError, match="another kind"), table_writer(tmp_path / "people.csv"):
        pass
    for rows in (1, 2):
        with table_writer(tmp_path / "scores.csv") as write:
            write(pd.concat([SCORES] * rows))
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 2
