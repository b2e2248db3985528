"""Asks a real model a question through the installed `spillway run`, and then through `spillway serve`."""

import json
import re
import subprocess
import sys
import urllib.request

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION, ANSWER = "What is the capital of France?", "Paris"


def ask_run() -> str:
    command = ["spillway", "run", MODEL, "--prompt", QUESTION, "--temperature", "0", "--max-tokens", "16"]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)


def ask_server(address: str) -> str:
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 16}
    request = urllib.request.Request(
        f"{address}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def ask_serve() -> str:
    with subprocess.Popen(
        ["spillway", "serve", MODEL, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if address := re.search(r"http://127\.0\.0\.1:\d+", line):
                    return ask_server(address[0])
            sys.exit("the server ended before it listened")
        finally:
            server.terminate()


def main() -> None:
    for ask in (ask_run, ask_serve):
        if ANSWER not in (answer := ask()):
            sys.exit(f"{ask.__name__}: the model answered {answer!r}")


if __name__ == "__main__":
    main()
