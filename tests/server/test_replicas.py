"""examples/replicas: two replicas behind vllm-router, with every port on the loopback."""

import contextlib
import os
import random
import re
import shutil
import signal
import string
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.scripted import assistant, user
from support.serving import CHAT, GREETING, ROUTES, Client, body_for, events_in, free_port, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "replicas" / "replicas.py"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

pytestmark = pytest.mark.skipif(not shutil.which("vllm-router", path=PATH), reason="needs vllm-router")


def is_up(client):
    with contextlib.suppress(ConnectionError):
        return client.ask("/health").status == 200


@contextlib.contextmanager
def example(model, router, replicas, *flags):
    """Yields the ids of its processes, and the key that it has made."""
    command = [sys.executable, EXAMPLE, model, "--port", router.port, "--metrics-port", free_port()]
    command += [
        "--replica-ports",
        *(each.port for each in replicas),
        "--device",
        "cpu",
        "--cpu-threads",
        1,
        *flags,
    ]
    environment = os.environ | {"PATH": PATH}
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
    ) as script:
        try:
            key = None if flags else script.stdout.readline().split()[-1]
            pids = [int(re.search(r"process (\d+)", script.stdout.readline())[1]) for _ in range(3)]
            wait_until(lambda: script.poll() is not None or all(map(is_up, [*replicas, router])), 120)
            yield pids, key
        finally:
            script.terminate()
    assert not any(map(psutil.pid_exists, pids))


def take_turn(router, conversation):
    """Returns how many of the prompt's tokens were cached, and how many it had."""
    session = {"X-Session-ID": conversation[0]["content"][:16]}
    reply = router.openai().chat.completions.create(model="any", messages=conversation, extra_headers=session)
    assert reply.choices[0].message.content == GREETING
    conversation += [assistant(GREETING), user("Go on.")]
    return reply.usage.prompt_tokens_details.cached_tokens, reply.usage.prompt_tokens


def test_conversations_stay_with_their_cache_and_outlive_a_replica(scripted):
    rng = random.Random(1)
    conversations = [[user("".join(rng.choices(string.ascii_letters, k=500)))] for _ in range(6)]
    router, *replicas = (Client(free_port()) for _ in range(3))
    with example(scripted, router, replicas, "--no-api-key") as (pids, _):
        sockets = [each for pid in pids for each in psutil.Process(pid).net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        lengths = [take_turn(router, each)[1] for each in conversations]
        for index in rng.choices(range(len(conversations)), k=20):
            cached, length = take_turn(router, conversations[index])
            assert cached > 0.9 * lengths[index]
            lengths[index] = length
        assert all(each.metrics().get(f"requests_total {CHAT} 200") for each in replicas)
        for route in ROUTES:
            body = body_for(route, "~", model="any", max_tokens=1, stream=True)
            assert all(events_in(router.ask(route, body, {"X-Session-ID": route}).data) for _ in range(4))
        for route in set(ROUTES) - {CHAT}:
            assert {each.metrics().get(f"requests_total {route} 200") for each in replicas} == {None, 4}

        os.kill(pids[0], signal.SIGKILL)
        assert min(take_turn(router, each)[0] for each in conversations) < 100  # some have moved
        assert min(take_turn(router, each)[0] for each in conversations) > 500


def test_by_default_a_web_page_cannot_reach_a_replica_through_the_router(scripted):
    router, *replicas = (Client(free_port()) for _ in range(3))
    with example(scripted, router, replicas) as (_, key):
        for route in ROUTES:
            body = body_for(route, "~", model="any", max_tokens=1)
            assert router.ask(route, body, {"Origin": "https://example.com"}).status == 401
        body = body_for(CHAT, "~", model="any", max_tokens=1)
        assert router.ask(CHAT, body, {"Authorization": f"Bearer {key}"}).status == 200
