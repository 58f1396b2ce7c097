import csv
import io
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import cutlayer
from cutlayer import InputError
from cutlayer.cli import app
from tests.data.clinic import HEADER, as_text, patients, save
from tests.helpers import partition_of, rows, seeded, small_mlp, train

ROWS = patients()
QUICK = {"data.clients": 2, "data.holdout": 0.3, "model.hidden": [4], "train.engine": "eager"}


def trained(table=(HEADER, *ROWS), **settings):
    return train(QUICK | {"data.source": save("clinic.csv", table)} | settings)


def held_out(result):
    return [row for client in partition_of(result) for row in client["holdout"]]


def assert_gives_the_runs_loss(result, predictions, labels):
    chosen = held_out(result)
    loss = log_loss(np.array(labels)[chosen], predictions.probabilities[chosen])
    assert loss == pytest.approx(result.summary["test_loss"], rel=1e-5)


def test_new_rows_in_any_form_get_the_runs_own_outputs():
    result = trained()
    Path("clinic.csv").rename("moved.csv")
    expected = cutlayer.predict(result.folder, "moved.csv")
    assert_gives_the_runs_loss(result, expected, [row[-1] for row in ROWS])
    for data in (
        save("a.csv", as_text([row[-2::-1] for row in (HEADER, *ROWS)], ";").upper()),
        save("b.csv", [row[:-1] for row in ROWS]),
        pl.read_csv("moved.csv"),
        pl.read_csv("moved.csv").to_dict(as_series=False),
    ):
        assert (cutlayer.predict(result, data).probabilities == expected.probabilities).all()
    lone = cutlayer.predict(result, save("one.csv", [ROWS[4][:-1]]))
    np.testing.assert_allclose(lone.probabilities, expected.probabilities[4:5])


def test_an_unseen_category_is_all_zeros_and_is_mentioned():
    result = trained()
    new = cutlayer.predict(result, save("new.csv", [HEADER[:-1], ["", "80", "Bern", "yes"]]))
    weight = json.loads((result.folder / "encoding.json").read_text())["encoding"]["columns"][
        "weight"
    ]
    x = torch.tensor([[0, (80 - weight["mean"]) / weight["scale"], 0, 0, 0, 0, 0, 1]]).double()
    np.testing.assert_allclose(new.probabilities, result.model()(x).softmax(1).detach(), rtol=1e-6)
    assert "1 missing cell(s) of 'age' count as the mean" in new.notes[0]
    assert new.notes[1].endswith("count as none of its own: bern.")


def test_the_command_writes_csv_in_which_text_stays_text():
    table = [["@id", *HEADER], *([f"=A{i}", *r[:-1], f"+{r[-1]}"] for i, r in enumerate(ROWS))]
    result = trained(table, **{"data.ignore": ["@id"]})
    command = ["predict", str(result.folder), "clinic.csv"]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    header, first, *rest = csv.reader(io.StringIO(printed))
    assert header == ["row", "'@id", "sick", "prediction", "probability_+ill", "probability_+well"]
    likeliest = "'+ill" if float(first[4]) > float(first[5]) else "'+well"
    assert (first[:2], first[3], len(rest)) == (["0", "'=A0"], likeliest, 39)
    statuses = [CliRunner().invoke(app, [*command, "--out", "p.csv"]).exit_code for _ in range(2)]
    assert statuses == [0, 2]
    assert Path("p.csv").read_text().splitlines() == printed.splitlines()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("age,city\n40,Basel\n", "new.csv has no column weight, smoker"),
        (
            "age,weight,city,smoker\nold,1,Basel,no\n",
            "row 2: 'old' in column 'age' is not a number",
        ),
        ("40,80\n41,81\n", "has 2 columns.*needs 5"),
    ],
)
def test_rows_that_do_not_fit_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        cutlayer.predict(trained(), save("new.csv", data))


def test_arrays_are_scaled_as_in_training():
    x, y = load_breast_cancer(return_X_y=True)
    result = train(QUICK | {"data.source": "breast-cancer"})
    assert_gives_the_runs_loss(result, cutlayer.predict(result, x), y)
    with pytest.raises(InputError, match=r"shape \(3,\), and the model takes \(30,\)"):
        cutlayer.predict(result, x[:, :3])


def test_a_model_that_was_an_object_is_handed_over_again():
    (x, y), model = rows(30), seeded(small_mlp)
    result = train(QUICK, model, (x, y))
    assert_gives_the_runs_loss(result, cutlayer.predict(result, x, model=model), y.numpy())
    assert model.fc1.weight.equal(seeded(small_mlp).fc1.weight)
    with pytest.raises(InputError, match=r"predict\(\.\.\., model="):
        cutlayer.predict(result, x)


def test_texts_are_classified_from_a_table_a_corpus_or_a_list():
    from tests.tiny_models import save_encoder, texts

    save_encoder(Path("encoder"))
    lines, labels = texts(20), ["a", "b"] * 10
    table = [["text", "y"], *zip(lines, labels, strict=True)]
    result = trained(
        table, **{"model.name": "./encoder", "data.text": "text", "method.name": "fedavg"}
    )
    for data in ("clinic.csv", save("lines.txt", "\n".join(lines)), lines):
        assert_gives_the_runs_loss(result, cutlayer.predict(result, data), labels)


def test_a_language_model_gives_each_texts_perplexity():
    from tests.tiny_models import save_decoder, texts

    save_decoder(Path("decoder"))
    lines = [text for text in texts(99) if len(text.split()) == 4]
    settings = {"data.source": save("lines.txt", "\n".join(lines)), "model.name": "./decoder"}
    result = train(QUICK | settings | {"method.name": "fedavg", "train.rounds": 1})
    losses = np.log(cutlayer.predict(result, lines).predicted[held_out(result)])
    assert losses.mean() == pytest.approx(result.summary["test_loss"])
