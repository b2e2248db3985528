"""Serves one model from several replicas, behind vllm-router. Every port is on the loopback.

    pip install vllm-router
    python examples/replicas/replicas.py MODEL --gpus 0 1 --context 32768

Flags that this script does not know go to each `spillway serve`. A client names its conversation in the
header X-Session-ID, and sends the key that SPILLWAY_API_KEY holds or that this script prints.
"""

import argparse
import contextlib
import os
import secrets
import signal
import subprocess
import sys

HOST = "127.0.0.1"


def router_command(port, metrics_port, replica_ports):
    return [
        "vllm-router",
        *("--host", HOST, "--port", str(port)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics_port)),
        *("--worker-urls", *(f"http://{HOST}:{each}" for each in replica_ports)),
        # Requests with the same X-Session-ID go to one replica. The default policy works only with vLLM.
        *("--policy", "sticky_least_loaded"),
        # By default the router takes minutes to notice that a replica has come or gone.
        *("--worker-startup-check-interval", "1", "--health-check-interval-secs", "2"),
        *("--cb-failure-threshold", "1", "--cb-timeout-duration-secs", "10"),
        *("--log-level", "error"),
    ]


@contextlib.contextmanager
def running(name, command, **environment):
    """In a session of its own, so that Ctrl-C reaches it once, from here.

    A second signal cuts replies short.
    """
    with subprocess.Popen(command, env=os.environ | environment, start_new_session=True) as process:
        try:
            print(f"{name} is process {process.pid}", flush=True)
            yield process
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--gpus", nargs="+", default=["0", "1"], help="one for each replica")
    parser.add_argument("--port", type=int, default=8080, help="the router's, which clients use")
    parser.add_argument("--metrics-port", type=int, default=29000, help="the router's")
    parser.add_argument("--replica-ports", type=int, nargs="+", help="by default, those after --port")
    parser.add_argument("--no-api-key", action="store_true", help="lets in anyone, web pages too")
    given, flags = parser.parse_known_args()
    ports = given.replica_ports or [given.port + 1 + index for index in range(len(given.gpus))]
    if len(ports) != len(given.gpus):
        parser.error("--replica-ports needs one port for each of --gpus")

    # The router hides a request's Host and Origin from the replicas, so only a key keeps web pages out.
    if given.no_api_key:
        flags.append("--no-api-key")
    elif not os.environ.get("SPILLWAY_API_KEY"):
        os.environ["SPILLWAY_API_KEY"] = key = secrets.token_urlsafe(24)
        print(f"The API key is {key}", flush=True)

    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit())
    with contextlib.ExitStack() as processes:
        for gpu, port in zip(given.gpus, ports, strict=True):
            serve = ["spillway", "serve", given.model, *flags, "--host", HOST, "--port", str(port)]
            processes.enter_context(running(f"The replica on port {port}", serve, CUDA_VISIBLE_DEVICES=gpu))
        route = router_command(given.port, given.metrics_port, ports)
        sys.exit(processes.enter_context(running(f"The router on port {given.port}", route)).wait())


if __name__ == "__main__":
    main()
