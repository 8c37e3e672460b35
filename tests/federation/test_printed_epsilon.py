"""What a run reports, against calculations that share no code with it."""

import dp_accounting as dp
import numpy as np
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant

from fedpriv.accounting.ledger import Ledger
from fedpriv.federation.statement import forecast
from tests.support import simulate

NO_CAP = "privacy.epsilon=null"


def by_dp_accounting(event, count, accountant=None):
    return (accountant or dp.rdp.RdpAccountant()).compose(event, count).get_epsilon(1e-5)


def by_opacus(noise_multiplier, rate, steps, accountant=RDPAccountant):
    found = accountant()
    found.history = [(noise_multiplier, rate, steps)]
    return found.get_epsilon(1e-5)


def terms(run):
    return [(g["unit"], g["observer"], g["adjacency"]) for g in run.summary["guarantees"]]


def printed(run):
    spent = run.summary["guarantees"][0]["epsilon"]
    assert run.folder.lines("metrics.jsonl")[-1]["epsilon"] == spent
    assert spent <= forecast(run.plan)[0].epsilon
    return spent


def test_central_with_poisson_sampling(tmp_path):
    run = simulate(tmp_path, "rounds=20")
    z = run.summary["noise_multiplier"]
    assert terms(run) == [("user", "others", "add_remove")]
    assert 3.99 < printed(run) <= 4
    assert printed(run) == pytest.approx(
        by_dp_accounting(dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(z)), 20)
    )
    assert printed(run) == pytest.approx(by_opacus(z, 0.1, 20), rel=1e-3)


def test_central_with_the_pld_accountant(tmp_path):
    run = simulate(tmp_path, "privacy.accountant=pld", "privacy.noise_multiplier=1")
    event = dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(1.0))
    assert printed(run) == pytest.approx(by_dp_accounting(event, 5, dp.pld.PLDAccountant()))
    assert printed(run) == pytest.approx(by_opacus(1.0, 0.1, 5, PRVAccountant), abs=0.02)


def test_central_with_a_fixed_cohort(tmp_path):
    run = simulate(tmp_path, "sampler=fixed")
    event = dp.SampledWithoutReplacementDpEvent(
        200, 20, dp.GaussianDpEvent(run.summary["noise_multiplier"] / 2)
    )
    assert terms(run) == [("user", "others", "replace_one")]
    assert printed(run) == pytest.approx(
        by_dp_accounting(event, 5, dp.rdp.RdpAccountant(None, dp.NeighboringRelation.REPLACE_ONE))
    )


@pytest.mark.parametrize("override", ["sampler=min_separation", "privacy.amplification=false"])
def test_central_without_amplification(tmp_path, override):
    run = simulate(tmp_path, override, "rounds=20")
    assert terms(run) == [("user", "others", "zero_out")]
    assert printed(run) == pytest.approx(
        by_dp_accounting(dp.GaussianDpEvent(run.summary["noise_multiplier"]), 2)
    )


def test_local_dp_charges_the_client_who_took_part_most(tmp_path):
    run = simulate(
        tmp_path, "privacy=local", "sampler=poisson", "rounds=20", "privacy.noise_multiplier=8", NO_CAP
    )
    with Ledger(run.folder.ledger) as ledger:
        turns = np.bincount(np.concatenate([cohort for _, cohort in ledger.cohorts()]), minlength=200)
        each = ledger.balances["user"].client_epsilons()
    assert turns.max() > 2 > turns.min()
    assert terms(run) == [("user", "server", "replace_one"), ("user", "others", "replace_one")]
    assert (
        printed(run)
        == each.max()
        == pytest.approx(by_dp_accounting(dp.GaussianDpEvent(4.0), int(turns.max())))
    )
    assert each[turns == 1] == pytest.approx(by_opacus(4.0, 1.0, 1), rel=1e-3)


def test_distributed_dp_counts_only_the_honest_survivors_and_no_amplification(tmp_path):
    run = simulate(tmp_path, "privacy=distributed", "cohort=100", "rounds=6")
    shares = run.plan.mechanism.placement.shares
    assert terms(run) == [("user", "server", "zero_out"), ("user", "others", "zero_out")]
    gaussian = by_dp_accounting(dp.GaussianDpEvent(shares.std * 85**0.5 / shares.l2_sensitivity), 3)
    assert gaussian <= printed(run) <= min(gaussian * 1.01, 4)


def test_dp_sgd_accumulates_over_rounds(tmp_path):
    shape = ("client=2", "data.examples_per_client=100", "train.batch_size=10", "rounds=20")
    run = simulate(tmp_path, "privacy=local_dpsgd", "privacy.noise_multiplier=1", NO_CAP, *shape)
    assert terms(run) == [("record", "server", "add_remove"), ("record", "others", "add_remove")]
    assert run.folder.lines("metrics.jsonl")[0]["epsilon"] == pytest.approx(3.44, abs=0.01)
    assert printed(run) == pytest.approx(11.02, abs=0.05)
    assert printed(run) == pytest.approx(by_opacus(1.0, 0.1, 200), rel=5e-3)


def test_dp_sgd_beneath_central_dp_gives_both_guarantees(tmp_path):
    run = simulate(tmp_path, "dpsgd.epsilon=2", "rounds=20", "train.batch_size=10")
    assert [term[:2] for term in terms(run)] == [
        ("user", "others"),
        ("record", "server"),
        ("record", "others"),
    ]
    record = run.summary["guarantees"][1]["epsilon"]
    step = dp.PoissonSampledDpEvent(0.5, dp.GaussianDpEvent(run.plan.dpsgd.noise_multiplier))
    assert 1.99 < record == pytest.approx(by_dp_accounting(step, 2 * 2))
    with Ledger(run.folder.ledger) as ledger:
        assert ledger.balances["record"].client_epsilons().max() == record


@pytest.mark.parametrize(
    ("mode", "noise"), [("central", 0.9), ("local", 4), ("local_dpsgd", 2), ("distributed", 3)]
)
def test_given_noise_the_run_stops_before_its_cap(tmp_path, mode, noise):
    run = simulate(
        tmp_path, f"privacy={mode}", f"privacy.noise_multiplier={noise}", "rounds=400", "cohort=20"
    )
    assert run.summary["status"] == "budget_exhausted"
    assert 0 < run.summary["rounds"] < 400
    assert 3 < printed(run) == forecast(run.plan)[0].epsilon <= 4


def test_no_privacy_claims_none(tmp_path):
    run = simulate(tmp_path, "privacy=none")
    assert (run.summary["guarantees"], run.summary["noise_multiplier"]) == ([], None)
    assert run.folder.lines("metrics.jsonl")[-1]["epsilon"] is None
