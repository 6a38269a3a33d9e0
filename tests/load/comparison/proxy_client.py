"""Runs as an agent: sends COUNT requests of 200 KB to each URL in turns, and prints the times of each as JSON."""

import json
import os
import sys
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

MESSAGE = {"role": "user", "content": "A line of code.\n" * 120}
BODY = json.dumps({"model": "gpt-5.4", "input": [MESSAGE] * 100}).encode()
HEADERS = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}


def main() -> None:
    connections = [HTTPConnection(urlsplit(url).netloc) for url in sys.argv[2:]]
    times: list[dict[str, list[float]]] = [{"first": [], "end": []} for _ in connections]
    for _ in range(int(sys.argv[1])):
        for connection, moments in zip(connections, times, strict=True):
            start = time.perf_counter()
            connection.request("POST", "/v1/responses", BODY, HEADERS)
            response = connection.getresponse()
            response.read(1)
            moments["first"].append(time.perf_counter() - start)
            rest = response.read()
            moments["end"].append(time.perf_counter() - start)
            if b"response.completed" not in rest:
                sys.exit(f"the answer was {rest[:200]!r}")
    json.dump(times, sys.stdout)


if __name__ == "__main__":
    main()
