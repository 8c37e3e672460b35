"""Secure aggregation by pairwise and self masks, with threshold recovery over a sparse neighbour graph.

Bonawitz et al. 2017; Bell et al. 2020. `Server` and `respond` exchange bytes and know no transport.
A server that follows the protocol learns the survivors' sum and nothing else about their vectors.
docs/secure-aggregation.md says what one that departs from it can do.
"""

from fedpriv.secagg.protocol.client import ClientLimits, respond
from fedpriv.secagg.protocol.errors import Aborted, Rejected
from fedpriv.secagg.protocol.graph import Graph, derive_graph
from fedpriv.secagg.protocol.server import Server
from fedpriv.secagg.protocol.wire import STAGES

__all__ = ["STAGES", "Aborted", "ClientLimits", "Graph", "Rejected", "Server", "derive_graph", "respond"]
