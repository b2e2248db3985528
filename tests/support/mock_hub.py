"""A hub on the loopback interface, which can refuse, stay silent, trickle or stall."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "some/model"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        with suppress(ConnectionError):  # the client has given up
            self._answer(self.server, unquote(urlsplit(self.path).path))

    def _answer(self, hub, path):
        name = path.removeprefix(f"/{REPO}/resolve/").partition("/")[2]
        if path == f"/api/models/{REPO}":
            siblings = [{"rfilename": name} for name in sorted(hub.files)]
            name, body = (
                "listing",
                json.dumps({"id": REPO, "sha": hub.revision, "siblings": siblings}).encode(),
            )
        elif name in hub.files:
            body = hub.files[name]
        else:
            return self._start(404, {})
        fault, hub.last_asked = hub.faults.get(name), time.monotonic()
        if fault == "silent":
            return hub.closing.wait()
        if isinstance(fault, tuple):
            return self._start(*fault)
        if fault == "login page":
            body = b"<html>Accept the terms of this network.</html>"
        etag = hashlib.sha256(body).hexdigest()
        self._start(200, {"X-Repo-Commit": hub.revision, "ETag": f'"{etag}"'}, len(body))
        if self.command == "HEAD":
            return None
        if name != "listing":
            hub.downloaded.append(name)
        if fault == "stall":
            self.wfile.write(body[: len(body) // 2])
            hub.closing.wait()
        elif fault == "trickle":
            while not hub.closing.wait(0.2):
                self.wfile.write(b" ")
        else:
            self.wfile.write(body)

    def _start(self, status, headers, size=0):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": size}).items():
            self.send_header(key, value)
        self.end_headers()


class MockHub(ThreadingHTTPServer):
    """Serves one repository. `faults` maps a file's name, or "listing", to a word or (status, headers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.downloaded, self.closing = {}, [], threading.Event()
        self.publish({})
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files):
        self.files, self.revision = files, hashlib.sha1(repr(files).encode()).hexdigest()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
