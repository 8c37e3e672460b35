import pytest
import torch

from fedpriv.algorithms.dpsgd import DpSgd
from tests.engines.zoo import FAST, matrix

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

CUDA = torch.device("cuda")


@pytest.mark.parametrize("dpsgd", [None, DpSgd(0.7, 0.5, 0.4, 3, 4.0)])
@pytest.mark.parametrize("engine", ["loop", "vmap", "layerwise"])
@pytest.mark.parametrize("name", FAST)
def test_a_gpu_gives_the_cpus_updates_and_keeps_them(name, engine, dpsgd):
    case = FAST[name]
    data, trainer = case.clients([5, 0, 13, 1, 8]), case.trainer(dpsgd, CUDA, engine=engine)
    trained, expected = case.train(trainer, data), matrix(case.train(case.trainer(dpsgd), data))
    assert trainer.description.startswith(engine) or name == "recurrent"
    assert trained.updates.squared_norms().is_cuda
    # cuDNN's convolutions run in TF32 by default.
    assert (matrix(trained) - expected).norm() < 5e-3 * expected.norm()


def test_the_data_moves_once():
    case = FAST["mlp"]
    data, trainer = case.clients([5, 8]), case.trainer(device=CUDA)
    case.train(trainer, data)
    moved = trainer._local._x._whole
    case.train(trainer, data, [1])
    assert moved.is_cuda
    assert trainer._local._x._whole is moved
