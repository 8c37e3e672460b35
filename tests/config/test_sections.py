"""The settings that belong to one command."""

import dataclasses

import pytest

from fedpriv.audit.options import AuditSettings
from fedpriv.config.compose import compose, compose_section, help_for
from fedpriv.core.components import parse
from fedpriv.core.defaults import defaults_of
from fedpriv.core.errors import InputError
from fedpriv.deploy.device.policy import Policy
from fedpriv.planning.pate_settings import PateSettings


@pytest.mark.parametrize(
    ("name", "cls"), [("audit", AuditSettings), ("pate", PateSettings), ("policy", Policy)]
)
def test_a_file_its_class_and_its_help_agree(name, cls):
    assert set(defaults_of(name)) == {field.name for field in dataclasses.fields(cls)}
    assert parse(cls, defaults_of(name), name) == cls()
    assert all(f"{name}.{key}=" in help_for(name) for key in defaults_of(name))


@pytest.mark.parametrize(
    "override", ["audit.canaries=50", "+audit.x=1", "pate.answers=9", "policy.unit=user", "seeds=2"]
)
def test_other_commands_refuse_them(override):
    with pytest.raises(InputError, match="is not a setting"):
        compose([override])


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("audit.attacks=canaries", ["canaries"]),
        ("audit.attacks=canaries,inversion", ["canaries", "inversion"]),
        ("+audit.attacks=[canaries, inversion]", ["canaries", "inversion"]),
    ],
)
def test_a_list_needs_no_brackets(override, value):
    assert compose_section("audit", ["rounds=2", override]) == ({"attacks": value}, ["rounds=2"])
