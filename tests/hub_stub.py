"""As much of the Hugging Face Hub, on loopback, as downloading and committing files need."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler

from scripted import on_loopback

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if "/tree/" in self.path:
            return self.send(200, b"[]")
        name = re.sub(r"^/(datasets/owner/data/resolve/\w+/)?", "", self.path)
        if name not in self.server.files:
            return self.send(404, b"{}")
        data = self.server.files[name]
        return self.send(200, data, ETag=f'"{hashlib.sha256(data).hexdigest()}"', **{"X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def do_POST(self):
        body, route = self.rfile.read(int(self.headers["Content-Length"])), self.path.split("/")
        reply = {}
        if "create" in route:
            self.server.created = json.loads(body)
            reply = {"url": f"{self.server.url}/owner/model"}
        elif "preupload" in route:
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]
            }
        elif "commit" in route:
            files = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            self.server.pushed |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{self.server.url}/owner/model/commit/{COMMIT}", "commitOid": COMMIT}
        self.send(200, json.dumps(reply).encode())

    def send(self, status, data, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def serving(files):
    """The files are those of the dataset `owner/data`, and are also served from the root."""
    return on_loopback(Handler, files=files, pushed={}, paths=[])
