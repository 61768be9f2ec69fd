"""Sketches add up as their tensors do, and every element counts in them."""

import math

import pytest
import torch

from shardgate_compat.observe.sketches import WIDTH, Sketcher, norm_of
from shardgate_compat.observe.updates import few_whole


def sketch(tensor):
    return Sketcher().sketch("weight", tensor)


@pytest.mark.parametrize("shape", [(1025,), (WIDTH, WIDTH), (700, 1000)])
def test_a_sketch_is_linear_and_loses_no_element(shape):
    generator = torch.Generator().manual_seed(0)
    one, other = torch.randn(2, *shape, generator=generator, dtype=torch.float64)
    assert sketch(one).shape == (WIDTH,)
    torch.testing.assert_close(sketch(one + 3 * other), sketch(one) + 3 * sketch(other))
    for index in (0, one.numel() // 2, -1):
        single = torch.zeros(shape)
        single.view(-1)[index] = 1
        assert sketch(single).abs().sum() == 1
    for order in (1, 2, math.inf):
        assert norm_of(one, order) == pytest.approx(float(one.flatten().norm(order)))


def test_rows_that_cancel_do_not_vanish():
    rows = torch.tensor([1.0, -1.0]).repeat(500)[:, None] * torch.ones(1000, WIDTH)
    assert sketch(rows).norm() > rows.norm() / 100


def test_what_is_kept_whole_does_not_grow_with_the_model():
    weights = {f"layer{index}": torch.zeros(()).expand(1000, 1000) for index in range(120)}
    kept = few_whole(weights | {"bias": torch.zeros(1000)})
    assert kept.keys() == {"bias", "layer0"}
