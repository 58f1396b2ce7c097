from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from cutlayer import InputError
from cutlayer.data import federate
from cutlayer.data.source import Examples
from tests.data.clinic import experiment_on, read, save, shared_out

MESSAGES = [f'"Call {index} now, it is for you' for index in range(12)]
MESSAGES[7] = 'and that was the end of it"'


def test_tabs_with_stray_quotes_give_one_text_a_line():
    labels = ["ham", "spam"] * 6
    lines = "".join(f"{label}\t{text}\n" for label, text in zip(labels, MESSAGES, strict=True))
    source = cloudpickle.loads(cloudpickle.dumps(read(save("messages", lines))))
    assert (source.train.x.dtype, source.train.x.tolist()) == (object, MESSAGES)
    assert source.train.y.tolist() == labels
    with pytest.raises(InputError, match="holds text, which needs a language model"):
        shared_out("messages")


def test_prose_is_a_corpus_even_with_a_comma_on_each_line():
    save("books/a.txt", "\r\n\r\n".join(MESSAGES).encode("utf-16"))
    save("books/b.txt", "Well, yes\nNo, never\n")
    source = read("books/*.txt")
    assert source.train.x.tolist() == [*MESSAGES, "Well, yes", "No, never"]
    assert (source.files, source.train.y.any()) == ({"a": 12, "b": 2}, False)
    assert read("books/b.txt").train.x.tolist() == ["Well, yes", "No, never"]


def test_equal_texts_stay_on_one_side_and_token_targets_as_they_are():
    numbers = np.random.default_rng(0).integers(0, 40, (2, 60))
    for name, own in zip("ab", numbers, strict=True):
        lines = [f"Message {n} here" if i % 2 else f"message  {n} HERE" for i, n in enumerate(own)]
        save(f"phones/{name}.txt", "\n".join(lines))
    tokens = numbers.reshape(-1, 1) + np.arange(3)
    source = replace(read("phones/*.txt"), train=Examples("", tokens, tokens), token_targets=True)
    federation = federate(source, experiment_on("phones/*.txt"))
    trained, held_out = (
        {n for client in federation.clients.values() for n in tokens[getattr(client, role), 0]}
        for role in ("train", "holdout")
    )
    assert held_out
    assert not trained & held_out
    assert (federation.classes, federation.rows.y.tolist()) == ([], tokens.tolist())


def test_groups_that_share_a_text_are_one():
    rows = [["who", "note", "y"], *zip("aabbc", ["p", "q", "q", "r", "s"], "01010", strict=True)]
    groups = read(save("notes.csv", rows), text="note", group="who").groups
    assert len(set(groups[:4])) == 1
    assert groups[4] != groups[0]


@pytest.mark.needs("text")
def test_the_sms_collection_is_read_as_it_is(real_data):
    path = real_data / "text/sms_spam/SMSSpamCollection"
    lines = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
    source = read(path)
    assert source.train.x.tolist() == [text.strip() for _, text in lines]
    assert source.train.y.tolist() == [label for label, _ in lines]
