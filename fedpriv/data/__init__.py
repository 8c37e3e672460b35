"""Data sources, and the partitions that deal their examples out to clients."""

from fedpriv.core.parts import Registry
from fedpriv.data.base import Partition, Source

SOURCES: Registry[Source] = Registry(
    "data",
    {
        "fashion_mini": "fedpriv.data.fashion:FashionMini",
        "fashion_mnist": "fedpriv.data.fashion:FashionMnist",
        "synthetic": "fedpriv.data.synthetic:Synthetic",
        "table": "fedpriv.data.table.source:Table",
        "leaf": "fedpriv.data.leaf:Leaf",
        "text": "fedpriv.data.text:Text",
        "images": "fedpriv.data.images:Images",
        "npz": "fedpriv.data.npz:Npz",
        "hub": "fedpriv.data.hub:Hub",
        "python": "fedpriv.data.in_memory:FromPython",
    },
)

PARTITIONS: Registry[Partition] = Registry(
    "partition",
    {
        "auto": "fedpriv.data.partitions:Auto",
        "dirichlet": "fedpriv.data.partitions:Dirichlet",
        "shards": "fedpriv.data.partitions:Shards",
        "quantity": "fedpriv.data.partitions:Quantity",
        "iid": "fedpriv.data.partitions:Iid",
        "natural": "fedpriv.data.partitions:Natural",
    },
)
