from pathlib import Path

import pytest
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import cutlayer
from tests.helpers import assert_same, rows, seeded, small_mlp, train

X, Y = rows(30)


class Indexed(Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return X[index].numpy(), int(Y[index])


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        (X.numpy(), Y.numpy()),
        [X.tolist(), Y.tolist()],
        (X.clone().requires_grad_(), Y.int()),
        TensorDataset(X, Y),
        Subset(TensorDataset(X, Y), range(30)),
        Indexed(),
        Streamed(),
    ],
    ids=lambda data: type(data).__name__,
)
def test_data_in_any_form_gives_the_same_model(data):
    found, expected = (train({}, seeded(small_mlp), form) for form in (data, (X, Y)))
    assert_same(found.state_dict(), expected.state_dict(), 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": X}, r"should be a pair \(inputs, targets\)"),
        ({"data": TensorDataset(X)}, "should be a pair"),
        ({"data": {}}, "mapping of clients is empty"),
        ({"data": (X, Y), "model": small_mlp}, "should be an nn.Module, and is function"),
        ({}, "data.source: this is required"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(cutlayer.InputError, match=message):
        cutlayer.run(**arguments)


def test_a_run_made_from_objects_asks_for_them_again():
    result = train({}, small_mlp())
    with pytest.raises(cutlayer.InputError, match=r"cutlayer.run\(..., data=...\)"):
        cutlayer.run(result.folder / "experiment.toml")
    with pytest.raises(cutlayer.InputError, match="load_state_dict"):
        result.model()


def test_runs_started_together_get_folders_of_their_own():
    folders = {train({"train.rounds": 1}, small_mlp()).folder for _ in range(3)}
    assert folders == set(Path("runs").iterdir())
    assert len(folders) == 3


def test_every_public_name_is_what_the_api_defines():
    for name in cutlayer.__all__:
        assert getattr(cutlayer, name).__name__ == name
