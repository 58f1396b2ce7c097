"""The trained models' files."""

from cutlayer.models import Weights, first_twin
from cutlayer.training import storage
from cutlayer.training.checkpoint import Progress
from cutlayer.training.exports import write_exports
from cutlayer.training.folder import RunFolder
from cutlayer.training.setup import Setup


def write_models(setup: Setup, progress: Progress, folder: RunFolder) -> None:
    network = setup.job.network
    model = network.state_dict(first_twin(progress.output))
    storage.write_tensors(folder.model, model, {"format": "pt"})
    write_exports(setup, progress.output, folder)
    if own_tensors := setup.method.own_tensors:
        tensors: Weights = {}
        for client in setup.job.federation.clients:
            own = own_tensors(progress.state, client)
            names = {
                name: first for name, first in network.inventory.aliases.items() if first in own
            }
            tensors |= {f"{client}/{name}": own[first][0] for name, first in names.items()}
        storage.write_tensors(folder.clients, tensors, {"format": str(storage.FORMAT)})
