import pickle

import pytest

from tokenloom.tasks.sandbox.suite import Suite


@pytest.mark.parametrize(
    ("setup", "test", "names"),
    [
        ("", "assert set(common([1], [1])) == {1}", ("common",)),
        ("import math", "assert math.isclose(area(1), 3.14)", ("area",)),
        ("", "assert size(()) == sys.getsizeof(())", ("size",)),
        ("", "assert bisect([1], 0) == 0", ("bisect",)),
        ("", "assert abs(sum(10, 15)) == 6", ("sum",)),
        ("root = Node(1)", "assert height(root) == 1", ("Node", "height")),
        ("def twice(x): return 2 * x", "assert all(f(i) == twice(i) for i in range(3))", ("f",)),
    ],
)
def test_names_are_what_the_candidate_must_define(setup, test, names):
    assert Suite.mbpp(setup, [test]).names == names


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (Suite.mbpp, ("", ["assert f(1"]), "test code is not valid Python"),
        (Suite.mbpp, ("", ["return f(1)"]), "test code is not valid Python"),
        (Suite.mbpp, ("", ["assert f('\0')"]), "test code is not valid Python"),
        (Suite.mbpp, ("import", ["assert f(1)"]), "setup code is not valid Python"),
        (Suite.mbpp, ("from math import *", ["assert isclose(f(), 1)"]), r"import \*"),
        (Suite.mbpp, ("", []), "no test"),
        (Suite.mbpp, ("", ["# assert f(1)"]), "no test"),
        (Suite.mbpp, ("", ["assert True"]), "no test"),
        (Suite.humaneval, ("", "def check(:", "f"), "test code is not valid Python"),
        (Suite.humaneval, ("", "", "f"), "no test"),
        (Suite.humaneval, ("", "def check(candidate): pass", "f"), "no test"),
        (Suite.humaneval, ("", "def test_f(): assert f()", "f"), "never runs"),
        (Suite.humaneval, ("", "if __name__ == '__main__': assert f()", "f"), "never runs"),
        (
            Suite.mbpp,
            ("import unittest", ["class T(unittest.TestCase):\n  def test(s): f()"]),
            "never runs",
        ),
        (Suite.humaneval, ("", "def check(c):\n  import numpy.linalg\n  assert c()", "f"), "import numpy"),
        (Suite.mbpp, ("from pandas import Series", ["assert f(Series())"]), "import pandas"),
        (Suite.humaneval, ("", "def check(c): assert c()", "a b"), "not a Python name"),
    ],
)
def test_bad_tests_are_refused_in_one_line(make, arguments, cause):
    with pytest.raises(ValueError, match=cause) as error:
        make(*arguments)
    assert "\n" not in str(error.value)


def test_a_test_function_that_is_called_counts():
    assert Suite.mbpp("def one(): assert f()", ["def both(): one()", "both()"]).names == ("f",)


def test_suite_can_be_pickled_and_hashed():
    suite = Suite.mbpp("", ["assert f(1)"])
    assert {pickle.loads(pickle.dumps(suite))} == {suite}
