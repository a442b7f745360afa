import pytest
import torch

from geolip.activations import SquaredReLU


def test_two_derivatives_match_finite_differences():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(SquaredReLU(), x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(SquaredReLU(), x, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_neither_the_input_nor_the_incoming_gradient_is_overwritten(dtype):
    x, incoming = torch.tensor([-1, 0, 3], dtype=dtype, requires_grad=True), torch.full((3,), 0.5, dtype=dtype)
    SquaredReLU()(x).backward(incoming)
    assert (x.tolist(), incoming.tolist(), x.grad.tolist()) == ([-1, 0, 3], [0.5] * 3, [0, 0, 3])
