"""A server and its clients, driven one stage at a time."""

import numpy as np

from fedpriv.secagg.protocol import STAGES, ClientLimits, Server, derive_graph, respond

CONTEXT = b"run 7, round 3"


class Round:
    def __init__(
        self, clients=5, *, dimension=6, bits=16, dropout=0.2, collusion=0.0, min_survivors=1, graph=None
    ):
        self.clients = list(range(clients)) if isinstance(clients, int) else clients
        self.bits = bits
        self.policy = ClientLimits(1, min_survivors, dropout, collusion)
        self.graph = graph or derive_graph(len(self.clients), dropout, collusion)
        self.server = Server(
            self.clients,
            graph=self.graph,
            dimension=dimension,
            bits=bits,
            min_survivors=min_survivors,
            context=CONTEXT,
        )
        rng = np.random.default_rng(0)
        self.vectors = {client: rng.integers(-(2**63), 2**63, dimension) for client in self.clients}
        self.states = dict.fromkeys(self.clients)
        invitations = self.server.outgoing()
        self.ring = sorted(
            self.clients, key=lambda client: int.from_bytes(invitations[client][-4:], "little")
        )

    def ask(self, client, stage, message, **changes):
        """The client's (reply, state), without keeping the state."""
        settings = {
            "policy": self.policy,
            "context": CONTEXT,
            "bits": self.bits,
            "state": self.states[client],
        }
        settings["vector"] = self.vectors[client] if stage == "masked" else None
        return respond(client, stage, message, **settings | changes)

    def replies(self, silent=()):
        replies = {}
        for client, message in self.server.outgoing().items():
            if client not in silent:
                replies[client], self.states[client] = self.ask(client, self.server.stage, message)
        return replies

    def deliver(self, replies):
        for client, reply in replies.items():
            assert self.server.receive(client, reply)
        self.server.advance()

    def run(self, until=None, **silent):
        """`silent` names, by stage, the clients that drop there."""
        assert set(silent) <= set(STAGES)
        while self.server.stage != until:
            self.deliver(self.replies(silent.get(self.server.stage, ())))
        return self

    def assert_exact(self, survivors):
        columns = zip(*(self.vectors[client].tolist() for client in survivors), strict=True)
        total = self.server.total()
        assert self.server.survivors == sorted(survivors)
        assert total.dtype == np.uint64
        assert total.tolist() == [sum(column) % 2**self.bits for column in columns]


def flip(data, index):
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)
