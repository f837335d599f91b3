"""What `cipr-serve` adds to a request, and its memory over many. Run `cipr-data fetch bfcl` first.

The client, the proxy and an upstream that answers at once are three processes on loopback. Direct and
proxied requests alternate, so that both meet the same machine, which should be idle.
"""

import contextlib
import http.client
import itertools
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
import psutil

from cipr.core import read_sample
from cipr.core.protocols.chat_completions import write_tools
from cipr.support.storage import cache_folder
from cipr.support.tables import Table

TOOLS = 20
ROUTE = "/v1/chat/completions"
WARM_UP = 20
NEW_EVERY = 10  # in the memory run

Body = Callable[[int], bytes]


def call(name: str, **arguments: int) -> dict[str, object]:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "call00001", "type": "function", "function": function}


class Upstream(BaseHTTPRequestHandler):
    """Calls the first tool, in a few words and without parsing the request."""

    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        said = {"role": "assistant", "content": "I will use function_01."}
        called = {"tool_calls": [{"index": 0} | call("function_01", limit=10)]}
        if b'"stream":true' in body:
            choices = ({"delta": said}, {"delta": called}, {"delta": {}, "finish_reason": "tool_calls"})
            events = [*(json.dumps({"choices": [{"index": 0} | choice]}) for choice in choices), "[DONE]"]
            kind, text = "text/event-stream", "".join(f"data: {event}\n\n" for event in events)
        else:
            choice = {"index": 0, "message": said | called, "finish_reason": "tool_calls"}
            kind, text = "application/json", json.dumps({"choices": [choice]})
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def upstream() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Upstream) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield server.server_port
        finally:
            process.kill()


@contextlib.contextmanager
def proxy(upstream_port: int) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-c", "from cipr.serving.cli import main; main()"]
    flags = [f"--upstream=http://127.0.0.1:{upstream_port}", "--port=0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command + flags, stderr=log) as process:
        try:
            while not (address := re.search(r" at http://\S+:(\d+)/v1", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise click.ClickException(text)
                time.sleep(0.05)
            yield int(address[1]), psutil.Process(process.pid)
        finally:
            process.kill()


def bodies(bfcl: Path) -> dict[str, Body]:
    """By the kind of request. Each is a second turn: a call, its result, and a question that names a tool."""
    with next(bfcl.rglob("BFCL_v4_simple_python.json")).open() as lines:
        listed = (json.loads(line)["function"][0] for line in lines)
        distinct = {tool["name"]: tool for tool in itertools.islice(listed, 2 * TOOLS)}
    tools = write_tools(read_sample({"messages": [], "tools": list(distinct.values())[:TOOLS]}).tools)
    name = tools[0]["function"]["name"]

    def body(number: int, is_new: bool = False, **fields: object) -> bytes:
        messages = [
            {"role": "system", "content": "You are a careful assistant. Use the tools for all arithmetic."},
            {"role": "user", "content": "Find the area of a triangle with a base of 10 and a height of 5."},
            {
                "role": "assistant",
                "tool_calls": [call(name, base=10, height=5)],
            },
            {"role": "tool", "tool_call_id": "call00001", "content": '{"area": 25}'},
            {"role": "user", "content": f"Use {name} again, with a height of {number}."},
        ]
        functions = (tool["function"] for tool in tools)
        new = [{"function": f | {"description": f"{f['description']} ({number})"}} for f in functions]
        offered = [{"type": "function"} | tool for tool in new] if is_new else tools
        request = {"model": "m", "messages": messages, "tools": offered} | fields
        return json.dumps(request, separators=(",", ":")).encode()

    return {
        "the same tools": body,
        "the same tools, streamed": lambda number: body(number, stream=True),
        "new tools each time": lambda number: body(number, is_new=True),
    }


def timed(connection: http.client.HTTPConnection, body: bytes, is_proxied: bool = True) -> float:
    """Milliseconds until the last byte."""
    start = time.perf_counter()
    connection.request("POST", ROUTE, body, {"Content-Type": "application/json"})
    text = connection.getresponse().read()
    milliseconds = 1000 * (time.perf_counter() - start)
    if b"tool_calls" not in text or (b"function_01" in text) == is_proxied:
        raise click.ClickException(f"an unexpected reply: {text!r}")
    return milliseconds


def latency(body: Body, ports: tuple[int, int], process: psutil.Process, requests: int) -> dict[str, str]:
    direct, proxied = (http.client.HTTPConnection("127.0.0.1", port) for port in ports)
    start = sum(process.cpu_times()[:2])
    pairs = [(timed(direct, b, False), timed(proxied, b)) for b in map(body, range(WARM_UP + requests))]
    plain, through = zip(*pairs[WARM_UP:], strict=True)
    added = [after - before for before, after in pairs[WARM_UP:]]
    return {
        "direct": f"{statistics.median(plain):.2f}",
        "proxied": f"{statistics.median(through):.2f}",
        "added": f"{statistics.median(added):.2f}",
        "added, 95th percentile": f"{statistics.quantiles(added, n=20)[-1]:.2f}",
        "proxy's CPU, mean": f"{1000 * (sum(process.cpu_times()[:2]) - start) / len(pairs):.2f}",
    }


def memory(kinds: list[Body], port: int, process: psutil.Process, requests: int) -> Iterator[dict[str, str]]:
    connection, (whole, streamed, new) = http.client.HTTPConnection("127.0.0.1", port), kinds
    for number in range(1, requests + 1):
        timed(connection, (new if number % NEW_EVERY == 0 else streamed if number % 2 else whole)(number))
        if number % (requests // 10) == 0:
            yield {"requests": f"{number:,}", "MB": f"{process.memory_info().rss / 2**20:.1f}"}


@click.command(help=__doc__)
@click.option("--bfcl", type=click.Path(exists=True, path_type=Path), default=cache_folder() / "bfcl")
@click.option("--requests", type=click.IntRange(min=2), default=1000, help="Of each kind, for the latency.")
@click.option("--memory-requests", type=click.IntRange(min=10), default=20000)
def main(bfcl: Path, requests: int, memory_requests: int) -> None:
    kinds = bodies(bfcl)
    with upstream() as upstream_port:
        with proxy(upstream_port) as (port, process):
            ports = upstream_port, port
            rows = ({"request": k} | latency(body, ports, process, requests) for k, body in kinds.items())
            size = len(kinds["the same tools"](0))
            print(Table.of(f"Median milliseconds, with {TOOLS} tools in {size:,} bytes", rows), flush=True)
        with proxy(upstream_port) as (port, process):
            rows = memory(list(kinds.values()), port, process, memory_requests)
            print(Table.of(f"\nResident memory, with new tools in one request of {NEW_EVERY}", rows))


if __name__ == "__main__":
    main()
