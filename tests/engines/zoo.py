"""Small models that between them use every path of the trainers, and federations to train them on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedpriv.algorithms.settings import LocalTraining
from fedpriv.core.randomness import PublicStream, SecretStream
from fedpriv.core.vectors import Layout
from fedpriv.data.base import ArrayClients
from fedpriv.engines.select import make_trainer
from fedpriv.models.tasks import cross_entropy

CLASSES, TOKENS = 3, 40
CPU = torch.device("cpu")
PUBLIC, SECRET = PublicStream.from_seed(1), SecretStream.create(1)


class Net(nn.Module):
    """A module with a `forward` of its own, given as a function of the module and its input."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def mlp():
    return nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, CLASSES))


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1), nn.Tanh(), nn.MaxPool2d(2, 1), nn.Conv2d(4, 12, 2, dilation=2, bias=False),
        nn.Tanh(), nn.Flatten(), nn.Linear(12, CLASSES),
    )  # fmt: skip


def residual():
    def forward(net, x):
        x = net.stem(x)
        x = x + net.depthwise(functional.silu(net.norm(x)))
        x = functional.avg_pool2d(net.drop(x), 2)
        return net.head(functional.adaptive_avg_pool2d(x.tanh(), (2, 1)).view(x.size(0), -1))

    return Net(
        forward,
        stem=nn.Conv2d(2, 4, (3, 5), padding="same"),
        norm=nn.GroupNorm(2, 4),
        depthwise=nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"),
        drop=nn.Dropout2d(0.3),
        head=nn.Linear(8, CLASSES),
    )


def conv1d():
    return nn.Sequential(
        nn.Conv1d(2, 4, 3, 2, 2, bias=False), nn.ELU(inplace=True), nn.Flatten(), nn.Linear(20, CLASSES)
    )


def in_place():
    return nn.Sequential(
        nn.Linear(6, 9, bias=False), nn.ReLU(inplace=True), nn.Linear(9, 9), nn.Dropout(0.4, inplace=True),
        nn.ELU(inplace=True), nn.Linear(9, CLASSES),
    )  # fmt: skip


def tied():
    def forward(net, x):
        return net.out(net.mix(net.mix(net.table(x).mean(1)).tanh()))[:, :CLASSES]

    net = Net(
        forward, table=nn.Embedding(TOKENS, 5, padding_idx=0), mix=nn.Linear(5, 5), out=nn.Linear(5, TOKENS)
    )
    net.out.weight = net.table.weight
    return net


def attention():
    def forward(net, x):
        return net.head(net.layer(net.table(x) + net.place(net.positions)).mean(1))

    net = Net(
        forward,
        table=nn.Embedding(TOKENS, 8, padding_idx=1),
        place=nn.Embedding(4, 8),
        layer=nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, activation="gelu", batch_first=True),
        head=nn.Linear(8, CLASSES),
    )
    net.register_buffer("positions", torch.arange(4))
    return net


def frozen():
    net = Net(
        lambda net, x: net.head(net.middle(net.adapter(net.body(x)).tanh())) * net.scale,
        body=nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten()).requires_grad_(False),
        adapter=nn.Linear(108, 7),
        middle=nn.Linear(7, 7).requires_grad_(False),
        head=nn.Linear(7, CLASSES),
        scale=nn.Parameter(torch.tensor(1.5)),
        unused=nn.Linear(2, 2),
    )
    net.head.weight.requires_grad_(False)
    return net


def recurrent():
    def forward(net, x):
        outputs, (_, memory) = net.lstm(x)
        return net.head(net.gru(outputs.transpose(0, 1))[1][-1] + memory[-1])

    return Net(
        forward,
        lstm=nn.LSTM(8, 5, batch_first=True, bidirectional=True),
        gru=nn.GRU(10, 5, num_layers=2, dropout=0.2),
        head=nn.Linear(5, CLASSES),
    )


def branching():
    """Control flow on values, which vmap cannot follow."""
    return Net(lambda net, x: net.layer(x / 2 if x.abs().max() > 1e6 else x), layer=nn.Linear(6, CLASSES))


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    tokens: bool = False

    def model(self, seed=0):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return self.build()

    def clients(self, sizes, seed=0):
        """Each client's rows lie scattered among the others', and among rows that nobody holds."""
        random = np.random.default_rng(seed)
        owners = random.permutation(np.repeat(np.arange(-1, len(sizes)), [3, *sizes]))
        shape = (len(owners), *self.shape)
        x = random.integers(0, TOKENS, shape) if self.tokens else random.normal(size=shape).astype(np.float32)
        return ArrayClients.from_owners(x, random.integers(0, CLASSES, len(x)), owners, len(sizes))

    def trainer(self, dpsgd=None, device=CPU, kind=LocalTraining, **settings):
        data = self.clients([2])
        chosen = kind(**({"lr": 0.1, "batch_size": 4} | settings))
        return make_trainer(
            self.model(), cross_entropy, chosen, example=(data.x, data.y), device=device, dpsgd=dpsgd
        )

    def train(self, trainer, data, clients=None, public=PUBLIC, secret=SECRET):
        model = self.model()
        block = data.block(np.arange(data.population) if clients is None else np.asarray(clients))
        return trainer.train(Layout.of(model).read(model), block, public, secret)


FAST = {
    "linear": Case(lambda: nn.Linear(6, CLASSES), (6,)),
    "mlp": Case(mlp, (6,)),
    "cnn": Case(cnn, (2, 8, 8)),
    "residual": Case(residual, (2, 6, 6)),
    "conv1d": Case(conv1d, (2, 8)),
    "in_place": Case(in_place, (6,)),
    "tied": Case(tied, (4,), tokens=True),
    "attention": Case(attention, (4,), tokens=True),
    "frozen": Case(frozen, (2, 8, 8)),
    "recurrent": Case(recurrent, (3, 8)),
}
BRANCHING = Case(branching, (6,))


def matrix(trained):
    updates = trained.updates
    return updates.rows(torch.ones_like(updates.squared_norms(), dtype=torch.float32), slice(None)).cpu()


def assert_same(got, expected, tolerance=2e-5):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=tolerance, equal_nan=True)
