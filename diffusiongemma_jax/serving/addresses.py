"""Where a server may listen."""

import ipaddress
import socket

from diffusiongemma_jax.core.errors import UsageError


def is_loopback(host: str) -> bool:
    """By its spelling alone. No name is looked up, as its owner could point it anywhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(host: str, port: int, api_key: str) -> tuple[socket.socket, str]:
    """A listening socket, and the base URL for its clients."""
    if not api_key and not is_loopback(host):
        raise UsageError(f"Other machines could reach --host={host}, so it needs a key. Set DIFFUSIONGEMMA_API_KEY.")
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from error
    return listener, f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}/v1"
