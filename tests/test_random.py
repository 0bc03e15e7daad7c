import pytest
import torch
from torch import nn
from torch.nn import functional

from flowroute.trials.running import OwnGenerator

DRAWS = [
    lambda x: functional.dropout(x),
    lambda x: functional.dropout1d(x),
    lambda x: functional.rrelu(-x, training=True),
    lambda x: functional.gumbel_softmax(x),
    lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: torch.rand(64),
    lambda x: torch.randn_like(x),
    lambda x: torch.randint(3, 99, (64,)),
    lambda x: torch.randint_like(x, 99),
    lambda x: torch.randperm(64),
    lambda x: torch.multinomial(x, 4),
    lambda x: torch.bernoulli(x / 2),
    lambda x: torch.normal(x, 1.0),
    lambda x: torch.distributions.Beta(x, x).sample(),
    lambda x: nn.Linear(8, 8).weight,
]


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_follow_the_seed_and_leave_the_global_generator_alone(draw):
    state, results = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        with OwnGenerator(seed):
            results.append(draw(torch.ones(32, 8)))
    assert torch.equal(torch.get_rng_state(), state)
    assert [torch.equal(results[0], other) for other in results[1:]] == [True, False]
