"""`shardstream worker`: lend this machine's CPUs to a Ray cluster."""

from contextlib import suppress
from typing import Annotated

import typer

from shardstream_cli.common import note, say


def command(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="The head of the Ray cluster.")],
    num_cpus: Annotated[
        int | None, typer.Option(min=0, help="CPUs to lend. The default is all; 0 suits the trainer's own machine.")
    ] = None,
    node_ip: Annotated[
        str | None, typer.Option(metavar="IP", help="This machine's address. The default is the one facing the head.")
    ] = None,
) -> None:
    """Join this machine to a Ray cluster, for RemoteDataLoader and builds, until Ctrl-C.

    Whoever reaches a Ray port can run code there. With a head on 127.0.0.1 this listens on loopback only. With any
    other it listens on every interface, so use Ray's token authentication.
    """
    from shardstream.workers.ray.node import lend_machine

    def joined(ip: str) -> None:
        say(f"joined the cluster at {address} as {ip}. Ctrl-C leaves it.")

    with suppress(KeyboardInterrupt):  # the way to end it, and so no failure
        lend_machine(address, joined, num_cpus=num_cpus, node_ip=node_ip)
    note("left the cluster.")
