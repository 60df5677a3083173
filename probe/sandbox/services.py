"""The services outside a run that its libraries call by themselves."""

from __future__ import annotations

import os
import re

from .endpoints import ABSTRACT, TCP, UNIX, Endpoint

DNS_PORT, FIRST_X11_PORT, IBACM_PORT = 53, 6000, 6125
NAME_LOOKUPS = (
    r"(/var)?/run/(nscd|nslcd|avahi-daemon|systemd/(resolve|userdb|machine)|(samba/)?winbindd)/.*",
    r"/var/lib/sss/pipes/nss",
)
DEVICE_DAEMONS = (
    # NVIDIA's persistence daemon, fabric manager, IMEX and multi-process service
    r"(/var)?/run/(nvidia/driver/run/)?nvidia-[\w-]+/.*",
    r"/tmp/nvidia-mps/.*",
    # InfiniBand's address cache, SHARP's daemon, and the receive manager of GPUDirect-TCPX
    r"(/var)?/run/(ibacm(-unix)?\.sock|tcpx/.*)",
    r"@sharpd.*",
)
NEEDED = re.compile("|".join([*NAME_LOOKUPS, *DEVICE_DAEMONS]))
# Programs try these, and do without: the system log, a display and the desktop's bus.
OPTIONAL = re.compile(
    r"/dev/log|/run/systemd/(journal/.*|notify)|@?/tmp/\.X11-unix/.*|.*/wayland-\d+"
    r"|(/var)?/run/dbus/.*|/run/user/\d+/bus|@?/tmp/dbus-.*"
)


def is_needed(endpoint: Endpoint, is_on_this_node: bool) -> bool:
    if endpoint.kind in (UNIX, ABSTRACT):
        is_for_mps = os.path.dirname(endpoint.host) == os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
        return is_for_mps or bool(NEEDED.fullmatch(endpoint.host))
    return endpoint.port == DNS_PORT or (is_on_this_node and endpoint.port == IBACM_PORT)


def is_optional(endpoint: Endpoint) -> bool:
    display = re.fullmatch(r"[^/]*:(\d+)(\.\d+)?", os.environ.get("DISPLAY", ""))
    if endpoint.kind == TCP:
        return display is not None and endpoint.port == FIRST_X11_PORT + int(display[1])
    return bool(OPTIONAL.fullmatch(endpoint.host))
