"""`fedpriv account`: ε for some noise, or the noise for some ε. It loads neither torch nor Ray."""

import argparse
import json
from collections.abc import Sequence

from fedpriv.accounting import accountant
from fedpriv.accounting.accounts import Guarantee
from fedpriv.accounting.events import SENSITIVITY, Event, Gaussian, Repeated
from fedpriv.core.checks import between, positive
from fedpriv.core.errors import require
from fedpriv.mechanisms import SAMPLERS
from fedpriv.mechanisms.samplers import Schedule, default_cohort


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fedpriv account", description="User-level ε of Gaussian noise, without training."
    )
    parser.add_argument("--population", type=int, default=1000, help="the number of clients (1000)")
    parser.add_argument("--cohort", type=int, help="expected clients a round (a tenth)")
    parser.add_argument("--rounds", type=int, default=100, help="(100)")
    parser.add_argument("--delta", type=float, help="(1e-5, and lower from 100,000 clients up)")
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--noise-multiplier", type=float, help="noise std ÷ clip norm: prints its ε")
    wanted.add_argument("--epsilon", type=float, help="the budget: prints the noise that spends it")
    parser.add_argument("--accountant", choices=accountant.ACCOUNTANTS, default="rdp")
    parser.add_argument("--privacy", choices=("central", "local"), default="central")
    parser.add_argument("--sampler", choices=SAMPLERS.classes, help="(poisson; min_separation for local)")
    parser.add_argument("--max-participations", type=int, help="where each turn is charged (as a run would)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: Sequence[str]) -> int:
    given = _parser().parse_args(argv)
    between("--population", given.population, 1, 10**12)
    between("--cohort", given.cohort, 1, given.population)
    between("--rounds", given.rounds, 1, 10**9)
    between("--max-participations", given.max_participations, 1, given.rounds)
    between("--noise-multiplier", given.noise_multiplier, *accountant.NOISE_RANGE)
    positive("--epsilon", given.epsilon)
    delta = accountant.checked_delta("--delta", given.delta, given.population)
    schedule = Schedule(given.population, given.cohort or default_cohort(given.population), given.rounds)
    local = given.privacy == "local"
    name = given.sampler or ("min_separation" if local else "poisson")
    sampler = SAMPLERS.build({"name": name})
    secret = None if local else sampler.amplification
    require(
        not (secret and given.max_participations),
        f"--max-participations does not fit --sampler {name}, which charges everyone every round: leave it out.",
    )
    adjacency = secret.adjacency if secret else "replace_one" if local else "zero_out"
    # As in a run: calibrating caps the turns at an even share, and given noise leaves them uncapped.
    usual = sampler.most_turns(schedule) if given.noise_multiplier else schedule.fair_share
    turns = None if secret else given.max_participations or usual

    def whole_run(noise_multiplier: float) -> Event:
        event = Gaussian(noise_multiplier / SENSITIVITY[adjacency])
        return (
            Repeated(turns, event) if turns else Repeated(schedule.rounds, sampler.amplify(event, schedule))
        )

    noise = given.noise_multiplier or accountant.calibrate(whole_run, given.epsilon, delta, given.accountant)
    spent = accountant.epsilon([whole_run(noise)], delta, given.accountant)
    guarantee = Guarantee(spent, delta, "user", "server" if local else "others", adjacency, given.accountant)
    if given.json:
        terms = {
            "population": schedule.population,
            "cohort": schedule.expected_cohort,
            "rounds": schedule.rounds,
        }
        terms_of_sampling = {"sampler": name, "max_participations": turns}
        print(json.dumps({**guarantee.to_json(), "noise_multiplier": noise, **terms, **terms_of_sampling}))
    else:
        print(
            f"{guarantee}\nnoise multiplier {noise:.5g}; {schedule.expected_cohort:,} of {schedule.population:,} "
            f"clients for {schedule.rounds:,} rounds{f', at most {turns:,} turns each' if turns else ''}\n"
            f"({name} sampler, {guarantee.method})"
        )
    return 0
