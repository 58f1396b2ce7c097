"""Sites with tables of patients, under the default policy."""

from pathlib import Path

from tests.data.clinic import HEADER, patients, save
from tests.sites.parties import Consortium

NAMES = ("ana", "bo", "cy")
SCHEMA = """format = 1
columns.age = { range = [0, 100] }
label.classes = ["well", "ill"]
"""
PRIVATE = {"privacy.epsilon": 2, "data.schema": "schema.toml"}


def clinics(settings=None, names=NAMES, change=lambda name, table: table):
    """`change` may rewrite a site's table, whose first row is its header."""
    for seed, name in enumerate(names):
        save(f"rows/{name}.csv", change(name, [list(HEADER), *patients(80, seed)]))
    base = {"data.source": "rows/*.csv", "data.label": "sick", "method.name": "fedavg"}
    base |= {"model.hidden": [4], "train.rounds": 3, "train.local_steps": 2, "data.compare": False}
    base |= {"train.dtype": "float64", "train.device": "cpu"}
    settings = {key: own for key, own in (base | (settings or {})).items() if own is not None}
    parties = Consortium({name: f"rows/{name}.csv" for name in names}, settings)
    parties.policy = None
    return parties


def policy(text):
    Path("policy.toml").write_text(text)
    return "--policy", "policy.toml"


def recording():
    """For the coordinator's process: every frame that arrives goes to `received.bin`."""
    from cutlayer.sites.transport.wire import Decoder

    feed = Decoder.feed

    def recorded(self, frame):
        with Path("received.bin").open("ab") as file:
            file.write(frame)
        return feed(self, frame)

    Decoder.feed = recorded


def all_that_the_coordinator_has():
    files = [Path("received.bin"), *filter(Path.is_file, Path("run").rglob("*"))]
    return b"".join(file.read_bytes() for file in files).lower()


def quickly():
    """For the coordinator's process: a site that was refused is not waited for."""
    from cutlayer.sites.coordinator import connections

    connections._SECONDS_TO_COME_BACK = 0
