import json
from dataclasses import replace

import numpy as np
import pytest

from fedpriv.config.compose import as_override, compose, flattened
from fedpriv.core.errors import InputError
from fedpriv.planning.settings import Settings
from fedpriv.runs.tiers import resolved_tiers
from tests.data.helpers import request, source, write


def table(tmp_path, ids, column=None, **keys):
    rows = [f"{user},{index % 7},{index % 2},{int(index >= 10)}" for index, user in enumerate(ids)]
    file = write(tmp_path / "a.csv", "\n".join(["who,size,sick,wish", *rows]))
    return source("table", path=file, user="who", label="sick").load(
        replace(request(**keys), tier_column=column)
    )


def settings(*overrides):
    return Settings(compose(["public_seed=3", "tiers.epsilons=[1,10]", *overrides]))


def tiers_by_id(chosen, data):
    resolved = chosen.changed(resolved_tiers(chosen.values, data))
    assert resolved_tiers(resolved.values, data) == {}
    assert "name" not in json.dumps(resolved.values["tiers"])
    membership = resolved.tiers.membership(data.clients.population, request().stream)
    return dict(zip(data.user_ids, membership.tolist(), strict=False))


WISHES = [0] * 10 + [1] * 90
NAMES = [f"name{index}" for index in range(100)]


def test_of_client_gives_user_i_the_tier_at_i(tmp_path):
    found = tiers_by_id(settings(f"tiers.of_client={WISHES}"), table(tmp_path, range(100)))
    assert 60 < len(found) < 100 and all(tier == WISHES[int(user)] for user, tier in found.items())


@pytest.mark.parametrize("ids", [range(1, 101), NAMES, range(99)])
def test_of_client_is_refused_for_other_ids(tmp_path, ids):
    with pytest.raises(InputError, match=r"tiers\.of_user"):
        tiers_by_id(settings(f"tiers.of_client={WISHES}"), table(tmp_path, ids))


@pytest.mark.parametrize("way", ["mapping", "file", "column"])
def test_tiers_by_id_or_by_column(tmp_path, way):
    wishes = dict(zip(NAMES, WISHES, strict=True))
    given = {
        "mapping": "tiers.of_user={"
        + ",".join(f"{user.upper()}:{tier}" for user, tier in wishes.items())
        + "}",
        "file": f"tiers.of_user={write(tmp_path / 'tiers.json', wishes)}",
        "column": "tiers.column=wish",
    }[way]
    data = table(tmp_path, NAMES, "wish" if way == "column" else None)
    found = tiers_by_id(settings(given), data)
    assert len(found) > 60 and found.items() <= wishes.items()
    assert ("wish" in json.dumps(data.schema)) == (way != "column")


def test_a_user_whose_rows_disagree_gets_the_stricter_tier(tmp_path):
    found = tiers_by_id(settings("tiers.column=wish"), table(tmp_path, NAMES[:50] * 2, "wish"))
    assert all(tier == (NAMES.index(user) >= 10) for user, tier in found.items())


def test_random_tiers_follow_the_shares(tmp_path):
    found = tiers_by_id(settings("tiers.shares=[1,3]"), table(tmp_path, range(2000)))
    assert np.mean(list(found.values())) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        (["tiers.of_user={name1:0}"], {}, "gives no tier to"),
        (["tiers.of_user={name1:10}"], {}, "'10', which is no tier"),
        (["tiers.of_user={name1:0}"], {"partition": "iid"}, "own users"),
        (["tiers.of_user={name1:0}", "tiers.shares=[1,1]"], {}, "give one"),
        (["tiers.shares=[1e-9,1]"], {}, "in tier 0"),
        (["tiers.of_client=[0,1]", "tiers.resolved_for=4"], {}, "another run's clients"),
    ],
)
def test_bad_tiers_are_refused(tmp_path, given, keys, message):
    with pytest.raises(InputError, match=message):
        tiers_by_id(settings(*given), table(tmp_path, NAMES, **keys))


def test_tiers_by_user_are_never_dealt_at_random_instead():
    with pytest.raises(InputError, match="need data with users"):
        settings("tiers.of_user={ann:0}").tiers.membership(10, request().stream)


def test_a_mapping_from_python_keeps_its_ids():
    wishes = {"ann.lee@example.org": 0, "Lee, Bo": 1, "7": 1}
    overrides = [as_override(*pair) for pair in flattened({"tiers": {"of_user": wishes}}).items()]
    assert settings(*overrides).tiers.of_user == wishes
