"""What the model proxy adds to a request, against the same request sent directly."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from rig.checks import expect
from rig.gate import Gate
from rig.jobs import Job
from rig.server import Server

PAIRS, EVENTS, INPUT_TOKENS = 100, 200, 50_000
CLIENT = Path(__file__).with_name("proxy_client.py")


class Provider(BaseHTTPRequestHandler):
    """Streams each event as a chunk of its own."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for chunk in CHUNKS:
            self.wfile.write(chunk)

    def log_message(self, *_: object) -> None:
        pass


def chunk_of(event: object) -> bytes:
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": EVENTS}
DELTAS = [{"type": "response.output_text.delta", "item_id": "item", "delta": f"word {n} "} for n in range(EVENTS)]
CHUNKS = [
    *(chunk_of(delta) for delta in DELTAS),
    chunk_of({"type": "response.completed", "response": {"usage": USAGE}}),
    b"0\r\n\r\n",
]


def worker_mib(server: Server) -> float:
    return max(process.resident_mib for process in server.own_processes() if process.name == "zeroshot-worker")


def proxied_requests(server: Server) -> dict[str, float]:
    client, notes = shutil.copy(CLIENT, server.rig.folder), server.rig.folder / "proxy-times"
    notes.write_text("")
    notes.chmod(0o666)
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as provider, Gate() as before, Gate() as after:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{provider.server_port}/v1"
        script = f'{before}; python3 {client} {PAIRS} {url} "$OPENAI_BASE_URL" >{notes}; {after}'
        run = server.submit(Job(agent_script=script, provider_url=url))
        before.wait_for_arrivals(1)
        server.settle()
        unused = worker_mib(server)
        before.release()
        after.wait_for_arrivals(1)
        used = worker_mib(server)
        after.release()
        server.finish(run)
        provider.shutdown()
    counted = json.loads(server.get(f"/api/runs/{run}"))["usage"]["inputTokens"]
    expect(counted == PAIRS * INPUT_TOKENS, f"{counted} input tokens were counted")
    direct, proxied = json.loads(notes.read_text())
    added = {moment: median(proxied[moment]) - median(direct[moment]) for moment in ("first", "end")}
    return {"proxy-first": added["first"], "proxy-end": added["end"], "proxy-memory": used - unused}
