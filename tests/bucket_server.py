"""A stand-in for Google Cloud Storage on loopback: as much of its JSON API as gcsfs and TensorStore use."""

import base64
import email
import hashlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "bucket"


class BucketServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.generations, self.lock = {}, {}, itertools.count(1), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self):
        """Sends every client here, and stops each from looking for credentials or for a cloud's metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file",
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
        }

    def put(self, name, data):
        self.objects[name] = data, next(self.generations)
        return self.about(name)

    def files(self, folder):
        found = self.objects.copy().items()
        return {name.removeprefix(f"{folder}/"): data for name, (data, _) in found if name.startswith(f"{folder}/")}

    def about(self, name):
        data, generation = self.objects[name]
        times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        numbers = {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}
        digests = {"md5Hash": hashlib.md5(data).digest(), "crc32c": google_crc32c.value(data).to_bytes(4)}
        hashes = {key: base64.b64encode(digest).decode() for key, digest in digests.items()}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **hashes, **numbers, **times}

    def answer(self, method, target, headers, body):
        """The status, the body, and any headers."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/batch/"):
            return self._batch(body)
        if "upload_id" in query:
            return self._resume(query["upload_id"], headers, body)
        route = re.search(r"/b/([^/]+)(/o)?/?([^/]*)(?:/(?:rewriteTo|copyTo)/b/[^/]+/o/(.+))?$", url.path)
        if route[1] != BUCKET:
            return 404, {"error": {"code": 404, "message": "The specified bucket does not exist."}}
        if not route[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        name = unquote(route[3]) or query.get("name")
        if method == "GET" and not name:
            return 200, self._list(query)
        generation = str(self.objects.get(name, (b"", 0))[1])
        if (is_upload := url.path.startswith("/upload/")) or name in self.objects:
            if query.get("ifGenerationMatch", generation) != generation:
                return 412, {"error": {"code": 412, "message": "Precondition Failed"}}
        else:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        if is_upload:
            return self._upload(name, query["uploadType"], headers, body)
        if route[4]:
            return 200, {"done": True, "resource": self.put(unquote(route[4]), self.objects[name][0])}
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b""
        return self._download(name, headers) if query.get("alt") == "media" else (200, self.about(name))

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(self.about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _download(self, name, headers):
        data, generation = self.objects[name]
        extra = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))) or not data:
            return 200, data, extra
        first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        if first > last:
            return 416, {"error": {"code": 416, "message": "Request range not satisfiable"}}
        return 206, data[first : last + 1], extra | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}

    def _upload(self, name, kind, headers, body):
        if kind == "resumable":
            number = str(next(self.generations))
            self.uploads[number] = name or json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": f"{self.url}/upload/storage/v1/b/{BUCKET}/o?upload_id={number}"}
        if kind == "multipart":
            boundary = email.message_from_string(f"Content-Type: {headers['Content-Type']}").get_boundary()
            about, content = body.split(f"--{boundary}".encode())[1:3]
            newline = b"\r\n" if about.startswith(b"\r") else b"\n"
            name = name or json.loads(about.partition(2 * newline)[2])["name"]
            body = content.partition(2 * newline)[2].removesuffix(newline)
        return 200, self.put(name, body)

    def _resume(self, number, headers, body):
        name, data = self.uploads[number]
        data += body
        if headers["Content-Range"].endswith(f"/{len(data)}"):
            return 200, self.put(name, bytes(data))
        return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}

    def _batch(self, body):
        parts = []
        for number, target in enumerate(re.findall(r"DELETE (\S+)", body.decode()), 1):
            status = self.answer("DELETE", target, {}, b"")[0]
            line = "204 No Content" if status == 204 else "404 Not Found"
            parts.append(f"--b\r\nContent-ID: <response-{number}>\r\n\r\nHTTP/1.1 {line}\r\n\r\n")
        return 200, ("".join(parts) + "--b--").encode(), {"Content-Type": "multipart/mixed; boundary=b"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *extra = self.server.answer(self.command, self.path, self.headers, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **dict(*extra)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *arguments):
        pass
