"""Tar shards, and a local HTTP server that can misbehave."""

import io
import re
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def write_tar(path, members, format=tarfile.PAX_FORMAT, mode="w"):
    """A member is a name with its bytes, or with the type of something that is no file."""
    with tarfile.open(path, mode, format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if content in (tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE):
                info.type, info.linkname, content = content, "a.txt", b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_shards(folder, counts=(5, 0, 9, 3)):
    """Sample `n` has the text of its number, and as many zeros."""
    numbers = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        members = []
        for number in [next(numbers) for _ in range(count)]:
            members += [
                (f"{number}.cls", f"number {number}".encode()),
                (f"{number}.bin", bytes(number)),
            ]
        write_tar(folder / f"{shard:02}.tar", members)
    return sum(counts)


def number_of(sample):
    assert sample["cls"] == f"number {len(sample['bin'])}".encode()
    return int(sample["__key__"])


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, self.server.folder / self.path.lstrip("/").partition("?")[0]
        status, data = (200, path.read_bytes()) if path.is_file() else (404, b"")
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            server.ranges.append(self.path)
            whole, status, data = data, 206, data[int(wanted[1]) : int(wanted[2]) + 1]
            status, data = server.misbehave(data, whole) or (status, data)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if server.has_etags and path.is_file():
            self.send_header("ETag", f'"{path.stat().st_ctime_ns}"')
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges, server.has_etags = folder, [], True
        server.misbehave = lambda data, whole: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
