"""Plans over a bare layout, and rounds of made-up updates through their mechanisms."""

import numpy as np
import torch

from fedpriv.core.randomness import SecretStream
from fedpriv.core.vectors import DenseUpdates, Layout
from fedpriv.planning.planner import make_plan
from fedpriv.planning.settings import Settings
from fedpriv.secagg.base import Answer, Question
from fedpriv.secagg.open_sum import OpenSum
from tests.support import values

FIXED_NOISE = ("privacy.noise_multiplier=1.0", "privacy.epsilon=null", "public_seed=1")


def layout_of(*shapes):
    return Layout(tuple(f"t{index}" for index in range(len(shapes))), shapes)


def plan_of(*overrides, shapes=((40, 50), (50,)), population=1000):
    settings = Settings(values(*overrides, base=FIXED_NOISE))
    return make_plan(settings, layout_of(*shapes), population, 60 * population)


def streams_of(plan, number=1, seed=0):
    return plan.streams(SecretStream.create(seed), number)


def total_of(plan, rows, state, streams, influence=None):
    """The sum that the server gets from clients with these updates, and the events that they emitted."""
    updates = DenseUpdates(torch.as_tensor(rows, dtype=torch.float32).clone(), plan.layout)
    clients = np.arange(len(rows))
    sent = list(plan.mechanism.send(updates, clients, state, streams, True, influence))
    summation = OpenSum(plan.summation.terms)
    answer = summation.answer(Question("train", clients), lambda _: ((s.clients, s.values) for s in sent))
    everyone = np.arange(plan.schedule.expected_cohort)
    return summation.collect(clients, b"", lambda *_: [Answer(everyone, answer.total)]), {
        s.event for s in sent
    }


def release_of(plan, rows, state=None, number=1):
    state = state or plan.mechanism.initial_state()
    streams = streams_of(plan, number)
    return plan.mechanism.release(total_of(plan, rows, state, streams)[0], state, number, streams)
