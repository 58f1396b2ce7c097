"""Under `data.id`, a row's side follows from its id and the seed alone."""

from collections import Counter

import pytest

import cutlayer
from cutlayer import InputError
from cutlayer.config import validate
from cutlayer.data import federate, read_source
from cutlayer.data.clients import ROLES
from tests.data.clinic import HEADER, patients, save
from tests.data.test_private_holdout import sides

COLUMNS = ["key", *HEADER]
ROWS = [[f"{n:04}", *row] for n, row in enumerate(patients(200))]
SHARES = {"data.id": "key", "data.holdout": 0.3, "data.validation": 0.2}


def federated(source, settings=()):
    experiment = validate(SHARES | {"data.source": source} | dict(settings))
    return federate(read_source(experiment.data, None, None), experiment)


def sides_of(rows, settings=(), columns=COLUMNS):
    return sides(federated(save("one.csv", [columns, *rows]), settings))


@pytest.mark.parametrize("settings", [{}, {"privacy.epsilon": 1.0}, {"data.clients": 3}])
def test_no_change_to_the_other_rows_or_cells_moves_a_row(settings):
    usual = sides_of(ROWS)
    assert sides_of(ROWS[:120], settings) == usual[:120]
    assert sides_of(ROWS[::-1], settings) == usual[::-1]
    mended = [[row[0], *other[1:]] for row, other in zip(ROWS, ROWS[::-1], strict=True)]
    assert sides_of(mended, settings) == usual
    assert sides_of([[int(row[0]), *row[1:]] for row in ROWS], settings) == usual


def test_a_row_keeps_its_side_in_any_file():
    save("sites/a.csv", [COLUMNS, *ROWS[:70]])
    file = save("sites/b.csv", [COLUMNS, *ROWS[70:]])
    assert sides(federated(file.replace("b.csv", "*.csv"))) == sides_of(ROWS)
    assert sides(federated(file, {"data.partition": "files"})) == sides_of(ROWS)[70:]


def test_the_shares_are_chances_and_the_seed_counts():
    many = [[f"p{n}", *ROWS[n % 200][1:]] for n in range(5000)]
    counts = Counter(sides_of(many))
    assert [counts[role] / 5000 for role in ROLES] == pytest.approx([0.5, 0.2, 0.3], abs=0.025)
    assert sides_of(ROWS, {"seed": 1}) != sides_of(ROWS)


def test_a_group_and_a_repeated_id_stay_on_one_side():
    usual = sides_of(ROWS)
    grouped = [[n % 40 if n < 150 else "", *row] for n, row in enumerate(ROWS)]
    found = sides_of(grouped, {"data.group": "who"}, ["who", *COLUMNS])
    assert found == [usual[n % 40 if n < 150 else n] for n in range(200)]
    repeated = [[n % 40, *row[1:]] for n, row in enumerate(ROWS)]
    assert sides_of(repeated) == sides_of(repeated, {"data.group": "key"}) == usual[:40] * 5


def test_the_id_is_no_feature_and_predictions_have_it():
    file = save("one.csv", [COLUMNS, *ROWS])
    assert list(federated(file).encoding.columns) == HEADER[:-1]
    settings = {"data.source": file, "data.id": "key", "train.rounds": 1}
    run = cutlayer.run(settings, report=False, progress=False)
    assert cutlayer.predict(run.folder, file).columns["key"] == [row[0] for row in ROWS]


def test_a_test_set_with_trained_ids_is_warned_of():
    test = save("test.csv", [COLUMNS, *ROWS[95:]])
    notes = federated(save("one.csv", [COLUMNS, *ROWS[:100]]), {"data.test": test}).notes
    assert any("5 rows of test.csv have a 'key' that is also" in note for note in notes)


def test_what_cannot_have_lasting_sides_is_refused():
    with pytest.raises(InputError, match="row 3: '' in column 'key' is no id"):
        sides_of([ROWS[0], ["", *ROWS[1][1:]], *ROWS[2:]])
    with pytest.raises(InputError, match=r"'key' is also .*data\.id"):
        sides_of(ROWS, {"data.label": "key"})
    with pytest.raises(InputError, match="is not a table"):
        federated("digits")
