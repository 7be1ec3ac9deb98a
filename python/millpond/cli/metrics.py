"""`millpond metrics`: what `ps` shows, for Prometheus."""

import argparse
import contextlib
import importlib.util
import signal
import sys
from typing import Any

_LOOPBACK = "127.0.0.1"
_HIGHEST_PORT = 65535


def add_to(commands: Any) -> None:
    parser = commands.add_parser("metrics", help="print or serve what ps shows, for Prometheus")
    parser.add_argument("--port", metavar="N", type=int, help="serve here; 0 takes any free port")
    parser.add_argument("--address", help=f"to listen on; by default {_LOOPBACK}")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    if options.port is None and options.address is not None:
        raise ValueError("--address needs --port N")
    if options.port is not None and not 0 <= options.port <= _HIGHEST_PORT:
        raise ValueError(f"--port is from 0 to {_HIGHEST_PORT}")
    if options.address is not None and not options.address.strip():
        raise ValueError("--address is empty: 0.0.0.0 stands for every address")
    if importlib.util.find_spec("prometheus_client") is None:
        raise ValueError("it needs prometheus-client: run `pip install prometheus-client`")
    from prometheus_client import CollectorRegistry, generate_latest

    from .series import Collector

    registry = CollectorRegistry()
    registry.register(Collector())
    if options.port is None:
        sys.stdout.buffer.write(generate_latest(registry))
    else:
        _serve(registry, options.address or _LOOPBACK, options.port)
    return 0


def _serve(registry: Any, address: str, port: int) -> None:
    """Until Ctrl-C or SIGTERM, which as a container's first process it would otherwise ignore."""
    from prometheus_client import start_http_server

    try:
        server, thread = start_http_server(port, address, registry)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot listen on port {port} of {address!r}: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        host = f"[{address}]" if ":" in address else address
        print(f"Serving http://{host}:{server.server_port}/metrics", flush=True)
        thread.join()
