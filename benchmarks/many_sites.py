"""How many sites can one coordinator hold? Run `python -m benchmarks.many_sites [SITES]`.

The coordinator is a real process. So many real sites would not fit on one machine, so each is a
thread with a TLS connection of its own, which sends back the weights that it was given.
"""

import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

import cutlayer
from cutlayer.config import validate
from cutlayer.sites.credentials import Credentials
from cutlayer.sites.negotiation import negotiate_with_coordinator
from cutlayer.sites.policy import Policy
from cutlayer.sites.settings import layout_of
from cutlayer.sites.site.connection import connected
from cutlayer.sites.site.site_data import offer_of
from cutlayer.sites.transport import Address
from cutlayer.sites.transport import messages as m
from cutlayer.sites.transport.wire import pack
from cutlayer.tasks.task import MEAN_LOSS
from cutlayer.training import Inputs, Trainer
from tests.sites.parties import Consortium

_SETTINGS = {"method.name": "fedavg", "model.name": "softmax", "train.rounds": 5}
_SETTINGS |= {"data.holdout": 0, "train.device": "cpu"}
_IDLE_SECONDS = 30


def _site(
    name: str, address: str, offer: m.Offer, layout: str, waiting: threading.Semaphore
) -> None:
    with connected(Address.of(address), Credentials.of_site(Path("keys", name))) as channel:
        negotiate_with_coordinator(channel)
        channel.keep_to(60)
        channel.send(m.Header(columns=None))
        waiting.release()
        channel.expect(m.Columns)
        channel.send(offer)
        channel.expect(m.Terms)
        channel.decoder.most_tensor_bytes = 1_000_000
        channel.send(m.Ready(layout=layout))
        channel.expect(m.Frozen)
        while True:
            request, weights, channel.task = channel.receive()
            if isinstance(request, m.Finish):
                return channel.send(m.Received())
            channel.send(
                m.Update(), pack(weights | {MEAN_LOSS: torch.ones(1, dtype=torch.float64)})
            )


def main(count: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    experiment = validate(_SETTINGS | {"data.source": "digits", "data.clients": 1})
    job = Trainer.of(experiment, Inputs()).job
    offer, layout = offer_of(job.federation, experiment, Policy()), layout_of(job)
    first, *others = names = [f"site{number}" for number in range(count)]
    with Consortium(dict.fromkeys(names), _SETTINGS) as parties, ThreadPoolExecutor(count) as pool:
        coordinator, waiting = parties.serve(), threading.Semaphore(0)
        coordinator.says("Listening")
        sites = []
        for name in others:
            sites.append(pool.submit(_site, name, parties.address, offer, layout, waiting))
            assert waiting.acquire(timeout=60), sites[-1].exception(0)
        process = psutil.Process(coordinator.process.pid)
        idle, threads = process.cpu_percent(_IDLE_SECONDS), process.num_threads()
        memory, began = process.memory_info().rss, time.monotonic()
        sites.append(pool.submit(_site, first, parties.address, offer, layout, waiting))
        coordinator.succeeds(600)
        for site in sites:
            site.result()
    rounds = cutlayer.Result("run").metrics
    print(
        f"{count:,} sites, idle: {threads:,} threads, {idle:.0f}% of a core, {memory / 1e6:.0f} MB"
    )
    print(f"The fewest sites in a round: {min(len(own['clients']) for own in rounds):,}")
    print(f"The median round: {statistics.median(own['seconds'] for own in rounds):.2f} s")
    print(f"From the last site's coming to the end: {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(int(sys.argv[1]) if sys.argv[1:] else 300)
