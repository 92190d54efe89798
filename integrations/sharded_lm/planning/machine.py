"""Telling which ranks share a machine, and so its memory."""

import platform
import socket

import psutil


def machine_identity() -> str:
    """The same for all ranks on this machine, and for no others.

    The name is not enough: two Macs can have the same one. But machines that reach each other
    cannot have the same addresses.
    """
    addresses = [
        entry.address
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    return " ".join([platform.node(), *sorted(addresses)])
