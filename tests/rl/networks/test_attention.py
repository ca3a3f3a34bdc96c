from math import cos, sin

import torch
from torch import nn

from timeloom.rl.networks.attention import Encoder, sinusoids


def test_a_layer_agrees_with_torchs_own():
    torch.manual_seed(0)
    encoder = Encoder(8, 2, 1, 5, epsilon=0.1)
    ours = encoder.layers[0]
    theirs = nn.TransformerEncoderLayer(8, 2, 5, 0.0, layer_norm_eps=0.1, batch_first=True, norm_first=True)
    projections = ours.query, ours.key, ours.value
    theirs.self_attn.in_proj_weight.data = torch.cat([each.weight for each in projections])
    theirs.self_attn.in_proj_bias.data = torch.cat([each.bias for each in projections])
    theirs.self_attn.out_proj.load_state_dict(ours.output.state_dict())
    theirs.linear1, theirs.linear2 = ours.feed_forward[1], ours.feed_forward[3]
    items, present = torch.randn(3, 4, 8), torch.arange(4) < torch.tensor([[4], [1], [2]])
    torch.testing.assert_close(encoder(items, present), theirs(items, src_key_padding_mask=~present))


def test_positions_reach_only_queries_and_keys():
    torch.manual_seed(0)
    encoder, items, positions = Encoder(4, 2, 1, 4), torch.randn(2, 3, 4), sinusoids(3, 4)
    torch.testing.assert_close(positions[2], torch.tensor([sin(2), cos(2), sin(0.02), cos(0.02)]))
    assert not torch.allclose(encoder(items, None, positions), encoder(items), atol=1e-4)
    alike = items[:, :1].expand(-1, 3, -1)
    torch.testing.assert_close(encoder(alike, None, positions), encoder(alike))


def test_dropout_acts_only_in_training_and_an_empty_row_is_finite():
    encoder, items = Encoder(4, 1, 2, 4, dropout=0.5), torch.randn(5, 3, 4)
    assert not torch.equal(encoder(items), encoder(items))
    assert torch.equal(encoder.eval()(items), encoder(items))
    assert encoder(items, torch.zeros(5, 3, dtype=torch.bool)).isfinite().all()
