"""A decorated answer is read as its class, and no answer is read as another class."""

import numpy as np
import pandas as pd
import pytest

from dynens.validation.label_outputs import INVALID_LABEL, encode_labels

TEMPLATES = [
    *("({})", "{}.", "**{}**", "[{}]", "'{}'", "`{}`", " {})\n", "**({})**.", r"$\boxed{{\text{{{}}}}}$"),
    *("Answer: {}", "ANSWER:{}", "**Answer:** {}", "**Answer**: **{}**", "**Final answer: {}**"),
    *("The correct answer is ({}).", "<answer>{}</answer>", '{{"answer": "{}"}}'),
]
CLASS_LISTS = [
    ["A", "B", "I"],
    ["a", "A"],
    ["A", "A*", "A+", "A-"],
    ["C", "C#", "C++"],
    ["spam", "not spam", "very spam"],
    ["<=50K", ">50K"],
    ["(A)", "(B)"],
    ["1", "Class 1"],
    ["猫", "犬"],
    [-1, 0, 1, 10, 11],
    [False, True],
]


@pytest.mark.parametrize("classes", CLASS_LISTS, ids=str)
def test_each_decoration_of_each_class_is_read_as_that_class(classes):
    for template in TEMPLATES:
        answers = pd.Series([template.format(label) for label in classes])
        assert encode_labels(answers, np.array(classes)).tolist() == list(range(len(classes))), template


def test_decoration_of_a_class_is_optional():
    answers = pd.Series(["b", "Answer: A", "Option B"])
    assert encode_labels(answers, np.array(["(A)", "(B)"])).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("classes", "answers"),
    [
        (["A", "B", "I"], ["I cannot help", "A good question", "Answer: I don't know", "Answer a question"]),
        (["A", "B"], ["not B", "The answer is not B", "Wrong answer: B", "~~B~~", "!B", "B?", "Answer:"]),
        (["A", "B"], ["A or B", "(A) or (B)", "A, B", "**A** **B**", "A. No, B.", "A*", "A+", "B'"]),
        ([0, 1, 5], ["-1", "(-1)", "1.5", ".5", "0.1.", "15", "1/5", "<5", "5%", "1,000", "Answer - 1"]),
        (["spam", "action", "pricing"], ["not spam", "non-spam", "class action", "option pricing"]),
        (["*", "**", "$", "$$"], ["***", "****", "$$$", "($$$$)"]),
        (["ab", "AB"], ["Ab", "(Ab)"]),
    ],
)
def test_other_text_is_not_a_class(classes, answers):
    assert encode_labels(pd.Series(answers), np.array(classes)).tolist() == [INVALID_LABEL] * len(answers)
