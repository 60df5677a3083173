"""Services on loopback that stand for a team's real ones, and note all that reaches them."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

READS = ("GET", "HEAD")


class Service:
    """It keeps objects by their path, as a bucket does. `answers` has what it says at other paths."""

    def __init__(self, objects=(), answers=(), tls=None):
        self.objects, self.answers, self.requests = dict(objects), dict(answers), []
        service = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                service.requests.append((self.command, self.path))
                status, headers, content = service.answer(self, body)
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

            do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = serve

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *args: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *args):
        self._server.shutdown()
        self._server.server_close()

    @property
    def writes(self):
        return [request for request in self.requests if request[0] not in READS]

    def answer(self, request, body):
        path, query = unquote(urlsplit(request.path).path), parse_qs(urlsplit(request.path).query)
        if path in self.answers:
            return 200, {}, self.answers[path].encode()
        if request.command == "PUT":
            self.objects[path] = body
        elif request.command == "DELETE":
            self.objects.pop(path, None)
        elif "list-type" in query:
            return 200, {}, self._listing(path, query.get("prefix", [""])[0]).encode()
        elif request.command in READS:
            return self._content(request, self.objects[path]) if path in self.objects else (404, {}, b"")
        return 200, {}, b""

    @staticmethod
    def _content(request, content):
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"', "Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
        if not (wanted := request.headers.get("Range")):
            return 200, headers, content
        first, _, last = wanted.removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1]
        return 206, {**headers, "Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}, part

    def _listing(self, bucket, prefix):
        sizes = {path.removeprefix(f"{bucket.rstrip('/')}/"): len(content) for path, content in self.objects.items()}
        time = "<LastModified>2027-01-01T00:00:00.000Z</LastModified>"
        listed = [
            f"<Contents><Key>{name}</Key><Size>{size}</Size>{time}</Contents>"
            for name, size in sorted(sizes.items())
            if name.startswith(prefix)
        ]
        inner = f"<IsTruncated>false</IsTruncated><KeyCount>{len(listed)}</KeyCount>{''.join(listed)}"
        return f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{inner}</ListBucketResult>'


class Hub(Service):
    """The Hugging Face Hub with one model. It offers each weights file through Xet too, as the real one does."""

    COMMIT = "c0" * 20
    CHUNK = 1 << 16

    def __init__(self, files):
        super().__init__()
        self.files = files
        self._by_hash = {hashlib.sha256(content).hexdigest(): content for content in files.values()}

    def answer(self, request, body):
        path = unquote(urlsplit(request.path).path)
        name = path.rpartition("/")[2]
        if "/resolve/" in path:
            return self._file(request, name)
        if "/xet-read-token/" in path:
            token = {"X-Xet-Cas-Url": self.url, "X-Xet-Access-Token": "made-up", "X-Xet-Token-Expiration": 1 << 33}
            return 200, token, json.dumps({"casUrl": self.url, "accessToken": "made-up", "exp": 1 << 33}).encode()
        if path.startswith("/v1/reconstructions/"):
            return self._reconstruction(request, name)
        if path.startswith("/xorbs/"):
            return self._content(request, self._xorb(name))
        if "/tree/" in path and "additional_chat_templates" not in path:
            listed = [
                {"type": "file", "path": file, "size": len(data), "oid": "0" * 40} for file, data in self.files.items()
            ]
            return 200, {}, json.dumps(listed).encode()
        if path.startswith("/api/models/") and "/tree/" not in path:
            facts = {"id": "team/model", "sha": self.COMMIT, "siblings": [{"rfilename": file} for file in self.files]}
            return 200, {}, json.dumps(facts).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    def _file(self, request, name):
        if name not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.COMMIT}, b""
        status, headers, content = self._content(request, self.files[name])
        digest = hashlib.sha256(self.files[name]).hexdigest()
        headers |= {"X-Repo-Commit": self.COMMIT, "ETag": f'"{digest}"'}
        if name.endswith(".safetensors"):
            route = f"{self.url}/api/models/team/model/xet-read-token/{self.COMMIT}"
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": route}
        return status, headers, content

    def _xorb(self, digest):
        """Each chunk has a header with its size twice, and is not compressed."""
        content = self._by_hash[digest]
        chunks = [content[start : start + self.CHUNK] for start in range(0, len(content), self.CHUNK)]
        return b"".join((b"\0" + len(chunk).to_bytes(3, "little")) * 2 + chunk for chunk in chunks)

    def _reconstruction(self, request, digest):
        size = len(self._by_hash[digest])
        if int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0]) >= size:
            return 416, {}, b""
        chunks = {"start": 0, "end": -(-size // self.CHUNK)}
        place = {"url": f"{self.url}/xorbs/{digest}", "url_range": {"start": 0, "end": len(self._xorb(digest)) - 1}}
        plan = {
            "offset_into_first_range": 0,
            "terms": [{"hash": digest, "unpacked_length": size, "range": chunks}],
            "fetch_info": {digest: [{"range": chunks, **place}]},
        }
        return 200, {}, json.dumps(plan).encode()


@contextmanager
def listening(family, kind, address):
    """Gives the socket's address, and a function that gives all that has reached it."""
    with socket.socket(family, kind) as server:
        server.bind(address)
        server.setblocking(False)
        if kind == socket.SOCK_STREAM:
            server.listen()

        def received():
            try:
                return [server.accept()[0].recv(99) if kind == socket.SOCK_STREAM else server.recv(99)]
            except BlockingIOError:
                return []

        yield server.getsockname(), received
