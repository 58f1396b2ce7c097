import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cutlayer
from cutlayer import InputError, memory
from tests.helpers import assert_same, layers, partition_of, rows, seeded, train

X, Y = (tensor.numpy() for tensor in rows(40))
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 3, 6, 5), dtype=np.uint8)


def trained(arrays, settings=None, model=None):
    np.savez("rows.npz", **arrays)
    small = {"data.source": "rows.npz", "data.clients": 2, "model.hidden": [4], "train.rounds": 1}
    return train(small | (settings or {}), model)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y},
        {"x_train": X, "y_train": Y},
        {"x": X, "y": Y, "names": np.array([{}], dtype=object)},
        {"x": np.asfortranarray(X).astype(">f8"), "y": Y.astype(">i2")},
        {"x": X, "y": Y[:, None]},
        {"x": X, "y": Y.astype(np.float32)},
        {"x": X, "y": np.eye(3)[Y]},
        {"x": X, "y": Y * 5 - 1},
        {"x": X, "y": np.array(["a", "b", "ç"])[Y]},
        {"x": X, "y": np.array([b"a", b"b", b"c"])[Y]},
    ],
)
def test_the_same_rows_saved_another_way_give_the_same_model(arrays):
    assert_same(trained(arrays).state_dict(), trained({"x": X, "y": Y}).state_dict(), 0)


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        (PIXELS, PIXELS / 255),
        (PIXELS.transpose(0, 2, 3, 1), PIXELS / 255),
        (PIXELS.transpose(0, 2, 3, 1) / 255, PIXELS / 255),
        (PIXELS[:, 0], PIXELS[:, :1] / 255),
        (PIXELS[:, 0] / 255, PIXELS[:, :1] / 255),
        (PIXELS.astype(np.int32) // 99, (PIXELS // 99).astype(float)),
    ],
)
def test_images_reach_the_model_as_channels_height_width(stored, meant):
    model = seeded(lambda: layers(conv=nn.Conv2d(meant.shape[1], 3, (6, 5)), flatten=nn.Flatten()))
    result = trained({"x": stored, "y": Y, "x_test": stored, "y_test": Y}, model=model)
    model.load_state_dict(result.state_dict())
    loss = nn.functional.cross_entropy(model(torch.from_numpy(meant)), torch.from_numpy(Y))
    assert result.summary["test_loss"] == pytest.approx(loss.item(), abs=1e-12)


def test_labels_are_reported_as_they_were_written():
    summary = trained({"x": X, "y": np.array(["no", "yes", "maybe"])[Y]}).summary
    assert summary["classes"] == ["maybe", "no", "yes"]
    assert "'maybe', 'no', 'yes'" in summary["notes"][0]


def test_each_file_is_a_client_and_its_rows_are_its_own():
    Path("sites [2026]").mkdir()
    for name, count in {"zürich": 10, "basel": 25, "test": 5}.items():
        np.savez(f"sites [2026]/{name}.npz", x=X[:count], y=Y[:count])
    file = Path("sites [2026]/experiment.toml")
    file.write_text('[data]\nsource = "*.npz"\ntest = "test.npz"\nholdout = 0.2')
    result = cutlayer.run(file, overrides={"train.rounds": 1}, report=False)
    clients = partition_of(result)
    assert [client["name"] for client in clients] == ["basel", "zürich"]
    assert [sorted(c["train"] + c["holdout"]) for c in clients] == [[*range(25)], [*range(10)]]
    assert (result.summary["train_rows"], result.summary["test_rows"]) == (28, 5)
    assert "test.npz is the test set" in result.summary["notes"][0]


def spoilt(array, value):
    array = array.astype(float)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"inputs": X, "labels": Y}, "needs arrays named x and y, and has inputs, labels"),
        ({"x": X, "y": Y[:-1]}, "the same number of rows"),
        ({"x": X[:0], "y": Y[:0]}, "holds no data"),
        ({"x": spoilt(X, np.nan), "y": Y}, "x has NaN or infinite.*row 7"),
        ({"x": X, "y": spoilt(Y, np.inf)}, "y has NaN or infinite.*row 7"),
        ({"x": spoilt(X, 1e60), "y": Y}, "too large for float32"),
        ({"x": X, "y": spoilt(Y, 0.5)}, 'label 0.5 in row 7.*train.loss = "mse"'),
        ({"x": X, "y": X}, r"y has shape \(40, 6\)"),
        ({"x": X, "y": Y * 0}, "every label is 0"),
        ({"x": X.astype(str), "y": Y}, "x must hold real numbers"),
        ({"x": X.astype(object), "y": Y}, "x holds Python objects"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, r"shape \(2,\), but.*\(6,\)"),
        ({"x": PIXELS, "y": Y, "x_test": PIXELS / 1, "y_test": Y}, "as they are, but.*uint8"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(arrays, message):
    with pytest.raises(InputError, match=message):
        trained(arrays, {"train.dtype": "float32"})
    assert not Path("runs").exists()


def test_every_damaged_file_is_named():
    np.savez("good.npz", x=X, y=Y)
    Path("cut.npz").write_bytes(Path("good.npz").read_bytes()[:900])
    Path("empty.npz").touch()
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("x.npy", "1,2,3")
        archive.writestr("y.npy", "1,2,3")
    with pytest.raises(InputError) as refusal:
        train({"data.source": "*.npz"})
    names = [Path(fault.split(" is not a readable")[0]).name for fault in refusal.value.faults]
    assert names == ["cut.npz", "empty.npz", "text.npz"]


def test_an_archive_too_large_for_memory_is_refused_unread(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 1000)
    with pytest.raises(InputError, match=r"Reading .*rows.npz needs about"):
        trained({"x": X, "y": Y})
