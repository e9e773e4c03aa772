"""A program that was written against the release still finds every name that it uses."""

import platform

import pytest

from tests.release import surface
from tests.release.signatures import python_api
from tests.release.snapshot import losses, released


def test_every_command_keeps_its_flags(tmp_path):
    assert losses(released("flags"), surface.flags(tmp_path)) == []


def test_a_config_keeps_its_keys():
    assert losses(released("config_keys"), surface.config_keys()) == []


def test_every_json_output_and_file_keeps_its_keys(tmp_path):
    assert losses(released("json_keys"), surface.json_keys(tmp_path)) == []


@pytest.mark.parametrize("family", surface.OPERATORS)
def test_every_family_keeps_its_stages_knobs_defaults_and_derived_variables(tmp_path, family):
    if family == "vnni" and platform.machine() != "x86_64":
        pytest.skip("dlboost needs an x86 CPU")
    assert losses(released(f"space_{family}"), surface.spaces(tmp_path, family)) == []


def test_the_further_kernels_keep_their_knobs_defaults_and_derived_variables():
    assert losses(released("further_spaces"), surface.further_spaces()) == []


def test_the_python_api_keeps_its_names_and_signatures():
    assert losses(released("python_api"), python_api()) == []


def test_the_pytorch_functions_and_operators_keep_their_signatures():
    assert losses(released("torch_api"), surface.torch_api()) == []


def test_the_comparison_allows_additions_and_names_every_loss():
    old = {"stage": {"values": [1, 2], "default": 1}, "flag": "-c"}
    assert losses(old, {"stage": {"values": [4, 2, 1], "default": 1, "new": 0}, "flag": "-c"}) == []
    assert losses(old, {"stage": {"values": [1], "default": 2}}) == [
        "/flag is gone",
        "/stage/values has lost 2",
        "/stage/default was 1, and is 2",
    ]
