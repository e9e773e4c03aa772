"""Call the export of `test_attention.py` on views of a cache, and compare it with PyTorch in float64."""

import sys

import torch

import heron_tune

kernel = heron_tune.load(sys.argv[1])
caches = torch.randn(2, 2, 3, 300, 64, dtype=torch.float16, device="cuda")
for queries, keys in (1, 1), (1, 200), (8, 65), (33, 77), (40, 200):
    q, (k, v) = caches.new_empty(2, queries, 6, 64).normal_().transpose(1, 2), caches[..., :keys, :]
    mask = torch.rand(2, 1, queries, keys, device="cuda") < 0.7
    mask[0, 0, 0] = False
    output = kernel(q, k, v, mask)
    wide = (x.double() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    assert output.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(output.double(), expected, atol=4e-3, rtol=1e-3)
