"""A package index on loopback, serving tiny wheels. They prove pinning and isolation, nothing about torch."""

import base64
import hashlib
import inspect
import io
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name

LOGIN_PAGE = b'<html><form><input type="password"></form><a href="/help">help</a></html>'


def wheel(name, version, requires=(), code="", tag="py3-none-any", checksums=True, module=None):
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    extras = sorted({found for need in requires for found in re.findall(r"extra == '(\w+)'", need)})
    fields = [f"Name: {name}", f"Version: {version}", *(f"Provides-Extra: {extra}" for extra in extras)]
    files = {
        f"{module or stem}/__init__.py": f"__version__ = {version!r}\n{code}\n",
        f"{info}/METADATA": "\n".join(
            ["Metadata-Version: 2.1", *fields, *(f"Requires-Dist: {need}" for need in requires), ""]
        ),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = f"{info}/RECORD,,\n"
    for path, text in files.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        record += f"{path},sha256={checksum},{len(text.encode())}\n" if checksums else f"{path},,\n"
    files[f"{info}/RECORD"] = record
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{stem}-{version}-{tag}.whl", data.getvalue()


def source_tree(folder, name, version, requires=(), code=""):
    """A checkout with its own build backend. Like DeepSpeed's, the build writes into its source tree."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "setup.cfg").write_text(f"[metadata]\nname = {name}\n")
    (folder / "code.py").write_text(code)
    (folder / "backend.py").write_text(
        f"import base64, hashlib, io, pathlib, re, zipfile\n{inspect.getsource(wheel)}\n"
        "def build_wheel(folder, *args, **kwargs):\n"
        "    pathlib.Path('written_by_the_build').touch()\n"
        f"    file, data = wheel({name!r}, {version!r}, {list(requires)!r}, pathlib.Path('code.py').read_text())\n"
        "    pathlib.Path(folder, file).write_bytes(data)\n"
        "    return file\n"
    )
    return folder


class Index:
    def __init__(self, password=None, unknown=404):
        self.files, self.requests = {}, []
        self.password, self.unknown = password, unknown
        # "drop" closes a download half way; "stall" holds it there until the index is closed.
        self.fault = None
        # "404" and "login" are its answer to everything, "login for files" to every download.
        self.outage = None
        self.front_page = False
        self.stalled, self._closing = threading.Event(), threading.Event()
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                index._answer(self)

            do_HEAD = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *args: None
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/simple/"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *args):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, version, requires=(), code="", **options):
        file, data = wheel(name, version, requires, code, **options)
        self.files[file] = data
        return f"{self.root}/files/{file}"

    def with_password(self, password):
        return self.url.replace("://", f"://user:{password}@")

    def asked_for(self):
        return {path.split("/")[2] for path in self.requests if path.startswith("/simple/")}

    def _answer(self, request):
        path = unquote(request.path.partition("?")[0])
        self.requests.append(path)
        login = "Basic " + base64.b64encode(f"user:{self.password}".encode()).decode()
        kind, _, name = path.strip("/").partition("/")
        listed = [file for file in self.files if kind == "flat" or canonicalize_name(file.split("-")[0]) == name]
        if self.password and request.headers.get("Authorization") != login:
            status, body = 401, b""
        elif self.outage == "404":
            status, body = 404, b""
        elif self.outage == "login" or (self.outage == "login for files" and kind == "files"):
            status, body = 200, LOGIN_PAGE
        elif self.front_page and (kind, name) == ("simple", ""):
            names = {canonicalize_name(file.split("-")[0]) for file in self.files}
            status, body = 200, "".join(f'<a href="{each}/">{each}</a>' for each in names).encode()
        elif kind == "files" and name in self.files:
            status, body = 200, self.files[name]
        elif listed:
            status, body = 200, "".join(f'<a href="/files/{quote(file)}">{file}</a>\n' for file in listed).encode()
        else:
            status, body = self.unknown, b""
        request.send_response(status)
        request.send_header("Content-Type", "application/zip" if kind == "files" else "text/html")
        request.send_header("Content-Length", str(len(body)))
        request.send_header("Cache-Control", "max-age=600" if body == LOGIN_PAGE else "no-cache")
        request.end_headers()
        if request.command == "HEAD":
            return
        fault = self.fault if kind == "files" else None
        request.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            self.stalled.set()
            self._closing.wait(600)
