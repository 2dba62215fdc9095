"""Every Python process of the tests imports this. It can then reach only loopback, and show its stack."""

import faulthandler
import os
import signal
import socket
import sys

_HERE = ("127.", "localhost", "::", "0.0.0.0", socket.gethostname())


def refuse_outside_hosts(event, arguments):
    host = None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    assert not host or str(host).startswith(_HERE), f"a test tried to reach {host}"


sys.addaudithook(refuse_outside_hosts)
if stacks := os.environ.get("BYOC_TEST_STACKS"):
    faulthandler.register(signal.SIGUSR2, os.open(stacks, os.O_WRONLY | os.O_APPEND | os.O_CREAT))
