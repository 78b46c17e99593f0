"""Any mask in which each query sees one range of keys, against the masked softmax."""

import random

import pytest
import torch

pytest.importorskip("transformers")

from cubinet import attention  # noqa: E402
from cubinet.transformers._ranges import find_ranges, options_for  # noqa: E402
from support import DEVICE, assert_close, normal  # noqa: E402

QUERIES, KEYS = 40, 50


def wandering_mask(rng):
    """Each end slides, stays or jumps, and keeps that habit for a while."""
    rows, ends, habits = [], [0, 1], [0, 1]
    for _ in range(QUERIES):
        for side in (0, 1):
            habits[side] = rng.choice([0, 1]) if rng.random() < 0.15 else habits[side]
            ends[side] = rng.randrange(KEYS) if rng.random() < 0.08 else ends[side] + habits[side]
        rows.append([ends[0] <= key < ends[1] for key in range(KEYS)])
    return rows


@pytest.mark.parametrize("seed", range(25))
def test_random_ranges(seed):
    rng = random.Random(seed)
    mask = torch.tensor([wandering_mask(rng) for _ in range(2)], device=DEVICE)
    q, k, v = normal(2, QUERIES, 1, 64), normal(2, KEYS, 1, 64), normal(2, KEYS, 1, 64)
    scores = (q[:, :, 0].double() @ k[:, :, 0].double().mT / 8).masked_fill(~mask, -torch.inf)
    found = attention(q.flatten(0, 1), k, v, **options_for(find_ranges(mask)))
    assert_close(found.view(2, QUERIES, 64), scores.softmax(-1).nan_to_num() @ v[:, :, 0].double())


@pytest.mark.parametrize(
    ("sees", "requests"),
    [
        (lambda q, k: (k <= q) & (k // 10 == q // 10), 4),
        (lambda q, k: ((k - q).abs() <= 3) & (k // 20 == q // 20), 2),
        (lambda q, k: (k <= q) | ((k // 10 == 1) & (q // 10 == 1)), 3),
        (lambda q, k: k // 8 == q // 8, 5),
    ],
)
def test_usual_masks_make_few_requests(sees, requests):
    index = torch.arange(QUERIES)
    assert len(options_for(find_ranges(sees(index[:, None], index)[None]))["kv_lens"]) == requests
