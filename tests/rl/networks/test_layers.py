import pytest
import torch
from torch import nn

from timeloom.rl.networks.layers import mlp
from timeloom.rl.settings import NetworkSettings


@pytest.mark.parametrize("shape", [(5, 3), (5, 2, 3)])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_stack_is_exactly_torchs_sequence_of_its_layers(shape, layer_norm, activation):
    torch.manual_seed(0)
    settings = NetworkSettings(activation=activation, last_activation=activation, layer_norm=layer_norm)
    stack, inputs = mlp(3, (8, 8), 4, settings), torch.randn(shape, requires_grad=True)

    def value_and_gradients(network):
        outputs = network(inputs)
        return outputs, torch.autograd.grad(outputs.square().sum(), [inputs, *stack.parameters()])

    torch.testing.assert_close(
        value_and_gradients(stack), value_and_gradients(nn.Sequential(*stack)), rtol=0, atol=0
    )
