import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cutlayer import InputError
from cutlayer.data.tables.encoding import Encoding, Summary, agree, apply, summarise
from tests.data.clinic import HEADER, patients, save, shared_out


def test_summaries_sent_as_json_give_what_pooled_rows_would():
    random = np.random.default_rng(0)
    numbers = random.normal([0, 1e9], [3, 0.01], (90, 2))
    numbers[:25, 0] = np.nan  # the first site never measures it
    words = np.array([*random.choice(["a", "b"], 80), *["c"] * 10])
    rows = pl.DataFrame(numbers, ["gappy", "large"]).fill_nan(None).with_columns(word=words)
    sites = {"x": rows[:20], "y": rows[20:70], "z": rows[70:]}
    sent = {name: summarise(own).model_dump_json() for name, own in sites.items()}
    agreed = agree({name: Summary.model_validate_json(text) for name, text in sent.items()})
    encoding = Encoding.model_validate_json(agreed.model_dump_json())

    scaled = np.nan_to_num(StandardScaler().fit_transform(numbers))
    one_hot = OneHotEncoder(sparse_output=False).fit_transform(words[:, None])
    expected = np.column_stack([scaled[:, 0], np.isnan(numbers[:, 0]), scaled[:, 1], one_hot])
    np.testing.assert_allclose(apply(encoding, rows, "float64"), expected, atol=1e-4)
    assert [(column, category or role) for column, role, category in encoding.features] == [
        *[("gappy", "value"), ("gappy", "missing"), ("large", "value")],
        *[("word", "a"), ("word", "b"), ("word", "c")],
    ]


def test_a_constant_is_not_blown_up_and_names_are_not_categories():
    rows = pl.DataFrame({"dose": [0.1] * 150, "name": [f"p{max(i, 2)}" for i in range(150)]})
    encoding = agree({"a": summarise(rows[:7]), "b": summarise(rows[7:])})
    assert (encoding.columns["dose"].scale, encoding.columns["name"].categories) == (1, ["p2"])


@pytest.mark.parametrize("fault", ['"count": -1', '"count": 1, "total": NaN', '"count": 1, "x": 1'])
def test_a_bad_summary_is_refused(fault):
    with pytest.raises(ValidationError):
        Summary.model_validate_json(f'{{"columns": {{"a": {{"kind": "number", {fault}}}}}}}')


def test_sites_must_agree_on_columns_and_their_kinds():
    number, word, other = (summarise(pl.DataFrame(d)) for d in ({"a": 1}, {"a": "x"}, {"b": 1}))
    with pytest.raises(InputError, match="'a' is a number at 'p' and a category at 'q'"):
        agree({"p": number, "q": word})
    with pytest.raises(InputError, match="Only one of 'p' and 'q' has the column 'a'"):
        agree({"p": number, "q": other})


def test_held_out_rows_do_not_shape_the_encoding():
    rows = patients()
    before = shared_out(save("clinic.csv", [HEADER, *rows]), clients=2)
    for row in before.clients["0"].holdout:
        rows[row][:3] = "999", "", "Bern"
    assert shared_out(save("clinic.csv", [HEADER, *rows]), clients=2).encoding == before.encoding


def test_some_sites_by_themselves_owe_nothing_to_the_others():
    save("sites/a.csv", [HEADER, *patients()])
    save("sites/b.csv", [HEADER, *(["99", "1", "Bern", *row[3:]] for row in patients())])
    everyone = shared_out("sites/*.csv", label="age", loss="mse")
    alone = everyone.among(["a"])
    trained = alone.clients["a"].train
    assert alone.rows.x[trained, 0].mean().item() == pytest.approx(0, abs=1e-12)
    assert alone.rows.y[trained].std(correction=0).item() == pytest.approx(1)
    bern = everyone.encoding.features.index(("city", "category", "bern"))
    assert (everyone.rows.x[:, bern].sum(), alone.rows.x[:, bern].sum()) == (40, 0)
