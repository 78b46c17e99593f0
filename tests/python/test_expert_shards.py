"""The engines' plug-ins cut a checkpoint's experts for each tensor-parallel rank."""

import pytest
import torch

from cubinet.checkpoints import read_scheme
from cubinet.plugins.experts import Collector, Shard
from formats import FORMATS, OTHER_FORMATS
from support import DEVICE, ints, normal

EXPERTS, HIDDEN = 2, 128


def load(format, inner, ranks):
    """Returns each rank's layer, and the values of each expert's gate, up and down."""
    config, quantise = (FORMATS | OTHER_FORMATS).get(format) or (FORMATS["awq"][0], None)
    layers = [torch.nn.Module() for _ in range(ranks)]
    with torch.device(DEVICE):
        collectors = [
            Collector(
                layer,
                Shard(
                    "x", EXPERTS, HIDDEN, inner // ranks, rank, ranks, torch.half, True, False, {}
                ),
                read_scheme(config),
                lambda _, expert: [expert],
            )
            for rank, layer in enumerate(layers)
        ]
    values = {}
    for expert in range(EXPERTS):
        for part in ("w1", "w3", "w2"):
            weight = torch.randn((HIDDEN, inner) if part == "w2" else (inner, HIDDEN)).half() / 12
            stored, value = quantise(weight) if quantise else ({"weight": weight}, weight)
            values[expert, part] = value.double().to(DEVICE)
            for name, tensor in stored.items():
                for layer in layers:
                    own = getattr(layer, f"{'w2' if part == 'w2' else 'w13'}_{name}")
                    own.weight_loader(own, tensor, name, part, expert)
    return [each.finish(layer) for each, layer in zip(collectors, layers, strict=True)], values


@pytest.mark.parametrize(
    "format",
    [None, "gptq", "awq", "compressed-int4", "compressed-fp8", "compressed-nvfp4", "fp8-tensor"]
    + ["fp8-block", "modelopt-blocks", "compressed-mxfp4"],
)
def test_the_ranks_add_up_to_the_layer(format):
    runs, values = load(format, 256, 2)
    x, ids, weights = normal(2, HIDDEN), ints([[0], [1]]), torch.ones(2, 1, device=DEVICE)
    found = sum(run(x, ids, weights).double() for run in runs)
    for token, row in enumerate(x.double()):
        inner = torch.nn.functional.silu(values[token, "w1"] @ row) * (values[token, "w3"] @ row)
        wanted = values[token, "w2"] @ inner
        assert (found[token] - wanted).norm() < 2e-3 * wanted.norm()


@pytest.mark.parametrize("inner", [128 * 3, 480])
def test_a_cut_through_a_block_of_scales_is_refused(inner):
    with pytest.raises(ValueError, match="cuts the blocks of weight_scale"):
        load("fp8-block", inner, 2)
