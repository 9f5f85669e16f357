"""Whose code is whose goes by where a file lies, and not by its package's name."""

import cProfile
import json
import sys
import types

import numpy as np
import pytest
import torch

import stoker
from stoker._datasets.fingerprint.code_digest import code_digest
from stoker._doctor.agent import places
from stoker._inspect.libraries import is_installed
from stoker._inspect.user_code import is_users_file, is_users_module
from stoker._inspect.walk import walk

SOURCE = """
import random

RNG = random.Random(0)

def scale():
    return {scale}

class Data:
    def __getitem__(self, index):
        return RNG.random() * scale()
"""


@pytest.fixture
def dataset_in(monkeypatch):
    def make(name, folder, scale=1):
        module = types.ModuleType(name)
        module.__file__ = f"{folder}/{name}/__init__.py"
        monkeypatch.setitem(sys.modules, name, module)
        exec(compile(SOURCE.format(scale=scale), module.__file__, "exec"), vars(module))
        return module.Data()

    return make


def reaches_the_generator(dataset):
    return any(node.name.endswith("RNG") for node in walk({"d": dataset}, budget=99, share=3))


def test_python_stoker_and_installed_packages_are_not_the_users():
    assert not any(is_users_file(one.__file__) for one in (json, np, torch, stoker))
    assert not any(map(is_users_module, ["builtins", "json", "torch._C._nn", "numpy.absent"]))
    assert is_users_file(__file__) and is_users_file("/home/me/my-packages/data.py")


@pytest.mark.parametrize("name", ["datasets", "timm", "project"])
def test_a_project_is_the_users_whatever_its_name(dataset_in, name):
    dataset = dataset_in(name, "/home/me/src")
    assert reaches_the_generator(dataset)
    assert places.definition(dataset, "__getitem__")
    assert code_digest(dataset) != code_digest(dataset_in(name, "/home/me/src", scale=2))


def test_a_namesake_is_not_trusted(dataset_in):
    dataset_in("statistics", sys.base_exec_prefix + "/src/app")
    assert not is_installed("statistics") and is_installed("json")


def test_an_installed_project_is_looked_into_and_a_library_is_not(dataset_in, monkeypatch):
    monkeypatch.setattr(places, "_dataset_packages", set())
    for name, is_project in ("project", True), ("datasets", False):
        dataset = places.leaf_dataset(dataset_in(name, "/env/lib/python3.11/site-packages"))
        assert reaches_the_generator(dataset) == is_project
        assert bool(places.definition(dataset, "__getitem__")) == is_project


def test_a_script_is_the_users_under_a_profiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cProfile)
    assert is_users_module("__main__")
