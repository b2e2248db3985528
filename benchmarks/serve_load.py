"""Streams replies from `spillway serve` to several clients at once, and prints the tokens a second.

    python benchmarks/random_gguf.py random.gguf
    spillway bench random.gguf --sequences 16 --tokens 512
    spillway serve random.gguf --sequences 16 --cache-tokens 20000 &
    python benchmarks/serve_load.py http://127.0.0.1:8080 --clients 16 --tokens 512

As in `spillway bench`, each client has a prompt of its own from Python's manual, tokens are sampled with the
default settings, and the clock runs only while all the clients are decoding. Unlike there, a reply is what
the model draws, so with offloaded experts the hit rate may differ.

It is for the models of random_gguf.py, whose tokens it can count in the text: each is a byte, or a word of
lower-case letters after a space. The server's own count corrects that one.
"""

import argparse
import asyncio
import bisect
import ipaddress
import json
import re
import time
import urllib.parse
from pydoc_data.topics import topics

TOKEN = re.compile(r" [a-z]+|.", re.DOTALL)
MANUAL = "\n".join(topics.values())
MOST_ROUNDS = 5


async def request(address, method, path, body=b""):
    """Returns the response's lines, each with the time it came. HTTP/1.1 frames each event within a chunk."""
    reader, writer = await asyncio.open_connection(*address, limit=2**24)
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    lines = [(time.perf_counter(), line) async for line in reader]
    writer.close()
    if lines[0][1].split()[1] != b"200":
        raise SystemExit(f"the server answered: {lines[-1][1].decode()}")
    return lines


async def metrics(address):
    lines = [line.decode().split() for _, line in await request(address, "GET", "/metrics")]
    return {words[0]: float(words[1]) for words in lines if words and words[0].endswith("_total")}


async def stream(address, prompt, tokens):
    """Returns the times at which text came, how many tokens had come by each, and the usage."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "stream": True}
    body["stream_options"] = {"include_usage": True}
    times, counts, usage = [], [0], None
    for arrived, line in await request(address, "POST", "/v1/chat/completions", json.dumps(body).encode()):
        event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
        if "error" in event:
            raise SystemExit(f"the server failed: {event['error']['message']}")
        usage = event.get("usage", usage)
        if event.get("choices") and (text := event["choices"][0]["delta"].get("content")):
            times.append(arrived)
            counts.append(counts[-1] + len(TOKEN.findall(text)))
    return times, [count * usage["completion_tokens"] / max(counts[-1], 1) for count in counts[1:]], usage


def speed_between(times, counts, start, end):
    """One client's, from its first text within that time to its last."""
    first, last = bisect.bisect_left(times, start), bisect.bisect_right(times, end) - 1
    return (counts[last] - counts[first]) / (times[last] - times[first]) if last > first else None


async def run_round(address, prompts, tokens):
    """None if the clients did not all decode together, as when a reply drew its end early."""
    before = await metrics(address)
    replies = await asyncio.gather(*(stream(address, prompt, tokens) for prompt in prompts))
    spent = {name: value - before[name] for name, value in (await metrics(address)).items()}
    if not all(times for times, _, _ in replies):
        return None
    start, end = max(times[0] for times, _, _ in replies), min(times[-1] for times, _, _ in replies)
    speeds = [speed_between(times, counts, start, end) for times, counts, _ in replies]
    if None in speeds or (end - start) * sum(speeds) < len(prompts) * tokens / 2:
        return None
    return {
        "clients": len(prompts),
        "tokens_per_second": sum(speeds),
        "seconds": end - start,
        "prompt_tokens": sum(usage["prompt_tokens"] for _, _, usage in replies) // len(prompts),
        "chunks_per_token": sum(len(times) for times, _, _ in replies)
        / spent["spillway_output_tokens_total"],
    }


def measure(url, clients, prompt_tokens, tokens):
    parts = urllib.parse.urlsplit(url)
    if parts.hostname != "localhost" and not ipaddress.ip_address(parts.hostname).is_loopback:
        raise SystemExit(f"{url} is not on the loopback")
    # The manual's words are mostly spelled out in bytes.
    prompts = [MANUAL[index * prompt_tokens :][:prompt_tokens] for index in range(clients)]
    address = parts.hostname, parts.port or 80
    asyncio.run(run_round(address, prompts, min(tokens, 32)))  # captures the graphs, and caches the prompts
    for _ in range(MOST_ROUNDS):
        if result := asyncio.run(run_round(address, prompts, tokens)):
            return result
    raise SystemExit("the clients never decoded together; raise the server's --sequences and --cache-tokens")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="of a server on the loopback, without a key")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=512, help="roughly")
    parser.add_argument("--tokens", type=int, default=512, help="of each reply")
    print(
        "decode {tokens_per_second:,.1f} tokens/s to {clients} clients, over {seconds:.2f} s; prompts of "
        "{prompt_tokens} tokens; {chunks_per_token:.2f} chunks a token".format(
            **measure(**vars(parser.parse_args()))
        )
    )


if __name__ == "__main__":
    main()
