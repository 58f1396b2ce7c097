"""SPSS and Stata files are read with their value labels and their declared missing values."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyreadstat
import pytest

import cutlayer
from cutlayer import InputError
from tests.data.clinic import read, said, save

FRAME = pl.DataFrame(
    {
        "age": [34, 89, 51, 99, 60, 42],
        "pain": [1, 2, 3, 1, 2, None],
        "ward": ["a", "b", "", "b", "a", "a"],
        "seen": [datetime.date(2024, 1, day) for day in range(1, 7)],
        "status": [0, 1, 0, 1, 1, 0],
    }
)
LABELS = {
    "age": {89: "89 or older", 99: "Refused"},
    "pain": {1: "None", 2: "Mild", 3: "Severe"},
    "status": {0: "Alive", 1: "Dead"},
}
WRITERS = {
    "sav": pyreadstat.write_sav,
    "zsav": lambda *given, **more: pyreadstat.write_sav(*given, compress=True, **more),
    "dta": pyreadstat.write_dta,
    "8.dta": lambda *given, **more: pyreadstat.write_dta(*given, version=8, **more),
}


def written(kind, frame=FRAME, **options):
    WRITERS[kind](frame, f"survey.{kind}", **{"variable_value_labels": LABELS} | options)
    return f"survey.{kind}"


@pytest.mark.parametrize("kind", WRITERS)
def test_labels_make_categories_unless_they_mark_a_few_numbers(kind):
    source = read(written(kind), missing="refused")
    assert source.train.table.to_dict(as_series=False) == {
        "age": [34, 89, 51, None, 60, 42],
        "pain": ["none", "mild", "severe", "none", "mild", None],
        "ward": ["a", "b", None, "b", "a", "a"],
        "seen": [datetime.datetime(2024, 1, day) for day in range(1, 7)],
    }
    assert source.train.y.tolist() == ["Alive", "Dead", "Alive", "Dead", "Dead", "Alive"]
    assert "read as numbers: 89 = 89 or older." in said(source)


def test_settings_take_codes_and_labels():
    file = written("sav")
    assert read(file, label="status == dead").train.y.tolist() == FRAME["status"].to_list()
    assert read(file, label="pain > 1").train.y[:5].tolist() == [0, 1, 1, 0, 1]
    assert read(file, missing="pain = 3").train.table["pain"].null_count() == 2
    assert read(file, site="status").sites[:2].tolist() == ["Alive", "Dead"]


def test_declared_missing_values_are_missing():
    ranges = {"age": [{"lo": 90, "hi": 99}], "pain": [3], "ward": ["b"]}
    table = read(written("sav", missing_ranges=ranges)).train.table
    assert table.null_count().row(0) == (1, 2, 3, 0)


def test_a_duration_in_spss_keeps_its_days():
    frame = pl.DataFrame({"stay": [90_000.0, 3.0], "y": [0, 1]})
    file = written("sav", frame, variable_value_labels={}, variable_format={"stay": "TIME8"})
    assert read(file).train.table["stay"].to_list() == [90_000, 3]


def test_new_rows_are_read_as_the_training_rows_were():
    settings = {"data.source": written("dta"), "data.holdout": 0.0, "train.rounds": 1}
    run = cutlayer.run(settings, report=False, progress=False).folder
    expected = cutlayer.predict(run, "survey.dta").probabilities[1:2]
    typed = save("new.csv", "age,pain,ward,seen\n89,Mild,b,2024-01-02\n")
    for new in written("sav", FRAME[1:2]), typed:
        np.testing.assert_allclose(cutlayer.predict(run, new).probabilities, expected, atol=1e-6)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_cut_short_is_refused(kind):
    content = Path(written(kind, pl.concat([FRAME] * 50))).read_bytes()
    for kept in 10, len(content) // 2, len(content) * 3 // 4:
        with pytest.raises(InputError, match=r"is not a readable (SPSS|Stata) file"):
            read(save("cut.bin", content[:kept]))


def test_a_value_label_that_crashes_the_library_is_refused():
    content = Path(written("sav", variable_value_labels={"ward": {"a": "Acute"}})).read_bytes()
    with pytest.raises(InputError, match="is not a readable SPSS file"):
        read(save("bad.sav", content.replace(b"a       \x05Acute", b"\x9d       \x05Acute")))
