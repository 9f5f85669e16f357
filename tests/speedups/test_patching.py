"""The patcher that the speedups, the doctor and the integrations share."""

import contextlib
import inspect
import types

import pytest

from stoker._util.patching import Patch, unwrapped, wrap


def doubled(original, *arguments, **options):
    return 2 * original(*arguments, **options)


def add(one, two=10, *, three=100):
    return one + two + three


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_python_function_by_its_name_or_by_its_code(everywhere):
    copy = types.FunctionType(add.__code__, globals(), None, add.__defaults__)
    copy.__kwdefaults__ = add.__kwdefaults__
    module = types.SimpleNamespace(add=copy)
    with contextlib.ExitStack() as undo:
        for _ in range(2):
            wrap(module, "add", doubled, undo, everywhere)
        assert (module.add(1), module.add(1, two=2, three=3)) == (222, 12)
        assert copy(1) == (222 if everywhere else 111)
        assert inspect.signature(module.add) == inspect.signature(add)
    assert module.add(1) == 111


def test_a_function_in_c_does_not_become_a_method():
    holder = type("Holder", (), {"size": len})
    wrap(holder, "size", doubled)
    assert holder().size("abc") == 6 and unwrapped(holder.size) is len


def test_a_later_patch_is_left_alone():
    module = types.SimpleNamespace(value=1)
    (patch := Patch(module, "value", lambda value: [value])).apply()
    module.value = 2
    patch.undo()
    patch.apply()
    assert module.value == [2]
    patch.undo()
    assert module.value == 2
