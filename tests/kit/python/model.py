"""A scripted model, which speaks the APIs of Codex (Responses) and Claude Code (Messages).

Each prompt takes it two steps: it has the CLI run one shell command, then answers.
"""

import json
import threading
import traceback
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

Json = dict[str, Any]

SHELL_TOOLS = {"exec_command": "cmd", "Bash": "command"}  # each with its parameter for the command
ANSWER_TOOL = "StructuredOutput"  # Claude Code takes the answer as a call to this tool


class Script(Protocol):
    def command(self, prompt: str) -> str:
        """The shell command to run for this prompt."""

    def answer(self, prompt: str, output: str) -> Any:
        """The node's response, given what that command printed."""


@dataclass
class ToolCall:
    name: str
    arguments: Json


def text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def latest_turn(conversation: list[Json]) -> tuple[str, list[str]]:
    """The last prompt from the server, and the tool results that have followed it."""
    prompt, results = "", []
    for item in conversation:
        if item.get("type") == "function_call_output":
            results.append(text_of(item["output"]))
        elif item.get("role") == "user":
            content = item["content"]
            for part in [{"text": content}] if isinstance(content, str) else content:
                if part.get("type") == "tool_result":
                    results.append(text_of(part.get("content", "")))
                elif '{"response": ...}' in part.get("text", ""):
                    prompt, results = part["text"], []
    return prompt, results


def reply_to(request: Json, script: Script) -> str | ToolCall:
    tools = {tool.get("name") for tool in request.get("tools", [])}
    shell = next((name for name in SHELL_TOOLS if name in tools), None)
    prompt, results = latest_turn(request.get("messages") or request["input"])
    if not shell or len(results) > 1:  # a side request, or the answer has been taken
        return "Done."
    if not results:
        return ToolCall(shell, {SHELL_TOOLS[shell]: script.command(prompt)})
    answer = {"response": script.answer(prompt, results[0])}
    return ToolCall(ANSWER_TOOL, answer) if ANSWER_TOOL in tools else json.dumps(answer)


def responses_events(reply: str | ToolCall, name: str) -> Iterator[Json]:
    item: Json
    if isinstance(reply, ToolCall):
        item = {"type": "function_call", "call_id": name, "name": reply.name, "arguments": json.dumps(reply.arguments)}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}
    usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
    yield {"type": "response.created", "response": {"id": name}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": name, "usage": usage}}


def messages_events(reply: str | ToolCall, name: str) -> Iterator[Json]:
    block: Json
    if isinstance(reply, ToolCall):
        block, stop = {"type": "tool_use", "id": name, "name": reply.name, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        block, stop = {"type": "text", "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": reply}
    usage = {"input_tokens": 0, "output_tokens": 0}
    message = {"id": name, "type": "message", "role": "assistant", "model": "scripted", "content": [], "usage": usage}
    yield {"type": "message_start", "message": message}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


def serve(script: Script, address: str = "127.0.0.1") -> str:
    """Serves the model until the program ends. Returns its base URL."""
    apis = {"/responses": responses_events, "/v1/messages": messages_events}

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            pass

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            events = apis.get(self.path.partition("?")[0])
            if not events:
                return self.send_error(404)
            try:
                reply = reply_to(json.loads(body), script)
            except Exception:  # a dropped connection would have the CLI try again for minutes
                traceback.print_exc()
                return self.send_error(400)
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events(reply, f"scripted_{uuid.uuid4().hex}"):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    server = ThreadingHTTPServer((address, 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{address}:{server.server_port}"
