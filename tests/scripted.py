"""Scripted models: policies that need no weights, and an endpoint on loopback."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cipr.core import Pair
from cipr.core.protocols.chat_completions import write_messages, write_tools
from cipr.core.renaming import with_real_names
from cipr.serving.proxy import prepare
from cipr.serving.settings import Serving
from cipr.transforms import Canonicalize
from helpers import ROOT


def _seen(meta, messages, tools):
    return json.dumps([meta.get("id"), write_messages(messages), write_tools(tools)])


def oracle(dataset, canonical=False, samples=None):
    """Answers with the reference of whichever side it is shown. It does not use the adapter."""
    written, references = dataset.info.manifest["canonicalize"], {}
    options = Canonicalize(**written) if written else Canonicalize()
    sides = {}  # each distinct one, and whether it has real names
    for name, config in dataset.info.configs.items():
        rows = (row for split in config.rows for row in dataset.rows(name, split))
        for row in (row for row in rows if not samples or row["source_id"] in samples):
            pair, sample, is_real = Pair.from_row(row), row["sample_id"], not config.canonicalize
            sides[sample, name, row["variant"]] = [(pair.perturbed, is_real)]
            if (sample, config.canonicalize) not in sides:
                unperturbed = [(pair.canonical, is_real), (with_real_names(pair.canonical), True)]
                sides[sample, config.canonicalize] = unperturbed
    for side, is_real in itertools.chain(*sides.values()):
        side = options.apply(side) if canonical and is_real else side
        for index in side.reference_indices():
            references[_seen(side.meta, side.messages[:index], side.tools)] = side.messages[index]
    return lambda request: references[_seen(request.meta, request.messages, request.tools)]


def model_dir(folder, **fields):
    saved = json.loads((ROOT / "tests/stored/model-v1/cipr.json").read_text())
    (folder / "cipr.json").write_text(json.dumps(saved | {"native": True} | fields))
    return str(folder)


def completion(content=None, calls=(), finish_reason="stop", **fields):
    """A response. A call is a name, and its arguments as they go on the wire."""
    listed = [{"id": "c", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    message = {"role": "assistant", "content": content, "tool_calls": listed or None}
    return {"model": "scripted", "choices": [{"message": message, "finish_reason": finish_reason}]} | fields


def chunk(finish_reason=None, index=0, **delta):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    return {"id": "r", "object": "chat.completion.chunk", "model": "scripted", "choices": [choice]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        server, body = self.server, json.loads(self.raw or "null")
        with server.lock:
            server.requests.append(
                {"body": body, "headers": self.headers, "path": self.path, "at": time.time()}
            )
            self.attempt = sum(request["body"] == body for request in server.requests)
            self.number = len(server.requests)
        with contextlib.suppress(ConnectionError):
            if (response := server.script(body, self)) is not None:
                self.send(200, json.dumps(response))

    do_GET = do_POST

    def stream(self, chunks):
        """Each is sent as soon as it is there. Those with a `type` are events of Responses or Messages."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        name = ""
        for each in chunks:
            name = f"event: {each['type']}\r\n" if isinstance(each, dict) and "type" in each else ""
            self.wfile.write(f"{name}data: {json.dumps(each)}\r\n\r\n".encode())
        self.wfile.write(b"" if name else b"data: [DONE]\n\n")

    def send(self, status, text, **headers):
        data = text.encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(data)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextlib.contextmanager
def on_loopback(handler, path="", **state):
    """A running server, with the `state` as its attributes."""
    with Server(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}{path}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def endpoint(script):
    """`script(body, handler)` returns a response, or sends one of its own."""
    return on_loopback(Handler, "/v1", script=script, requests=[], lock=threading.Lock())


@contextlib.contextmanager
def proxy(upstream_url, **settings):
    """The URL of a running `cipr-serve`."""
    server, listener = prepare(Serving(upstream=upstream_url, port=0, **settings))
    thread = threading.Thread(target=server.run, args=([listener],))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def real_server(model):
    """The URL of `transformers serve`, once it listens."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--device=cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    command = [Path(sys.executable).with_name("transformers"), "serve", model, *flags]
    with subprocess.Popen(command, env=environment) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
