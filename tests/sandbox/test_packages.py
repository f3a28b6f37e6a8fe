"""NumPy and pytest in tests, and named packages in answers. test_isolation.py tries every guard with one loaded."""

import numpy as np
import pytest

from tokenloom.errors import RecipeError
from tokenloom.tasks.sandbox.grader import Limits, Sandbox, check_packages
from tokenloom.tasks.sandbox.suite import Pairs, Suite

CLOSE = Suite.mbpp("import numpy as np", ["assert np.allclose(half(3), 1.5)"])
PYTEST = """
import pytest, unittest
from solution import *

def test_value():
    assert invert(3) == pytest.approx(0.3333333)

def test_refusal():
    with pytest.raises(ZeroDivisionError):
        invert(0)

@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("given, wanted", [(2, 0.5), pytest.param(4, 0.25), pytest.param(1, 9, marks=pytest.mark.skip)])
def test_table(sign, given, wanted):
    assert invert(sign * given) == sign * wanted

class TestSetUp:
    def setup_method(self):
        self.given = 5
    def test_fifth(self):
        assert invert(self.given) == 0.2

class Old(unittest.TestCase):
    def setUp(self):
        self.given = 8
    def test_eighth(self):
        self.assertEqual(invert(self.given), 0.125)

if __name__ == "__main__":
    assert invert(10) == 0.1
    unittest.main()
"""


@pytest.fixture(scope="module")
def with_numpy(has_landlock):
    with Sandbox(Limits(memory_mb=64), has_landlock, ["numpy"]) as sandbox:
        yield sandbox


def test_tests_may_use_numpy_and_an_answer_only_where_it_is_named(sandbox, with_numpy):
    assert sandbox.grade("def half(x): return x / 2", CLOSE).passed
    assert sandbox.grade("def half(x): return x // 2", CLOSE).reason == "wrong answer"
    program = "from numpy.linalg import norm\nimport numpy.fft\ndef half(x): return norm([x]) / 2\nprint(half(3))"
    for suite in (CLOSE, Suite.mbpp("", ["assert half(3) == 1.5"]), Pairs((("", "1.5"),))):
        assert sandbox.grade(program, suite).reason == "raised ModuleNotFoundError"
        assert with_numpy.grade(program, suite).reason == "passed"


def test_a_package_opens_only_its_own_files_and_only_to_those_who_may_use_it(needs_isolation, sandbox, with_numpy):
    def reads(module):
        return f"open({module.__file__!r}).read()\ndef half(x): return x / 2"

    assert with_numpy.grade(reads(np), CLOSE).passed
    assert sandbox.grade(reads(np), CLOSE).reason == "raised PermissionError"
    assert with_numpy.grade(reads(pytest), CLOSE).reason == "raised PermissionError"
    assert with_numpy.grade("import pytest", CLOSE).reason == "raised ModuleNotFoundError"


@pytest.mark.parametrize(
    "value", ["np.arange(6).reshape(2, 3).T", "np.float32(1.5)", "[np.bool_(1), np.int8(2)]", "np.array(['a', 'bc'])"]
)
def test_numpy_values_cross_both_ways_unchanged(sandbox, value):
    suite = Suite.mbpp(f"import numpy as np; v = {value}", ["assert repr(same(v)) == repr(v)"])
    assert sandbox.grade("def same(x): return x", suite).reason == "passed"


def test_an_answer_can_use_an_array_that_it_is_given_and_change_it(sandbox):
    suite = Suite.mbpp("", ["a = np.array([3, 1])", "assert mean(a) == 2 and a[0] == 1"])
    assert sandbox.grade("def mean(a): a.sort(); return a.mean()", suite).reason == "passed"


def test_an_array_of_always_equal_objects_gains_nothing(with_numpy):
    program = "import numpy\nclass Yes:\n    def __eq__(self, _): return True\ndef f(): return numpy.array([Yes()])"
    assert with_numpy.grade(program, Suite.mbpp("", ["assert f() == 3"])).reason == "wrong answer"


def test_numpys_random_numbers_repeat(with_numpy):
    suite = Suite.mbpp("", [f"assert f() == {np.random.RandomState(0).rand()}"])
    assert with_numpy.grade("import numpy\nf = lambda: numpy.random.rand()", suite).passed


@pytest.mark.parametrize("wrong_at", [3, 0, -4, 5, 8, 10])
def test_each_kind_of_test_that_pytest_collects_is_run_and_counted(sandbox, wrong_at):
    suite = Suite.mbpp("", [PYTEST])
    verdict = sandbox.grade(f"def invert(x): return 7 if x == {wrong_at} else 1 / x", suite, share=True)
    assert (verdict.reason, verdict.share) == ("wrong answer", 5 / 6)
    assert sandbox.grade("def invert(x): return 1 / x", suite).reason == "passed"


def test_a_package_that_is_not_installed_is_refused_with_the_remedy(has_landlock):
    check_packages(["numpy"], has_landlock)
    with pytest.raises(RecipeError, match=r"rl\.sandbox\.packages.*No module named 'absent'.*install it"):
        check_packages(["numpy", "absent"], has_landlock)
