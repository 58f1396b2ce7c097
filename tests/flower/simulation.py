"""The program of `test_flower`: a real Flower simulation, whose clients take the planned steps."""

from safetensors.torch import save_file

from tests.helpers import UNEQUAL, seeded, sites, small_cnn, with_base
from tests.isolation import require_isolation
from tests.replay import Replay

SETTINGS = {"train.lr": 0.03, "train.local_epochs": 1, "train.schedule": "harmonic", "train.k0": 2}
WEIGHTINGS = ("aflam-parameter", "aflam-client")


def main():
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    from cutlayer.flower import Aflam

    client, server, count = ClientApp(), ServerApp(), len(UNEQUAL)

    @client.train()
    def _(message, context):
        name = list(UNEQUAL)[context.node_config["partition-id"]]
        replay = Replay(with_base(SETTINGS), seeded(small_cnn), sites((2, 6, 6)))
        replay.t = message.content["config"]["server-round"] - 1
        replay.model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        (visit,) = (visit for visit in replay.plan.visits(replay.t) if visit.client == name)
        arrays = ArrayRecord(replay.local(replay.model, visit).state_dict())
        metrics = MetricRecord({"num-examples": UNEQUAL[name], "lr-sum": sum(visit.rates)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server.main()
    def _(grid, context):
        for weighting in WEIGHTINGS:
            everyone = {"min_train_nodes": count, "min_available_nodes": count}
            strategy = Aflam(weighting, cap=3, fraction_evaluate=0, **everyone)
            result = strategy.start(grid, ArrayRecord(seeded(small_cnn).state_dict()), 3)
            assert abs(sum(strategy.weights.values()) - 1) < 1e-9
            save_file(result.arrays.to_torch_state_dict(), weighting)

    ray = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 100_000_000}
    backend = {"init_args": ray, "client_resources": {"num_cpus": 1}}
    run_simulation(server, client, count, backend_config=backend)


if __name__ == "__main__":
    require_isolation()
    main()
