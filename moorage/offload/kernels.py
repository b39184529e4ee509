"""AdamW's arithmetic, twice, with the same bits: so weights do not depend on who updated them."""

import math
from collections.abc import Callable

import numpy as np
import torch

from moorage.offload.layout import MOMENT, PEAK, SQUARE
from moorage.offload.work import Planes, Terms


def fused(weights: torch.Tensor, gradient: torch.Tensor, state: Planes, terms: Terms) -> None:
    """Torch's own kernel for the CPU."""
    torch._fused_adamw_(
        [weights],
        [gradient],
        [state[MOMENT]],
        [state[SQUARE]],
        [state[PEAK]] if PEAK in state else [],
        [torch.scalar_tensor(terms.step, dtype=torch.float32, device="cpu")],
        lr=terms.lr,
        beta1=terms.beta1,
        beta2=terms.beta2,
        weight_decay=terms.weight_decay,
        eps=terms.eps,
        amsgrad=PEAK in state,
        maximize=terms.maximize,
    )


def stepwise(
    weights: torch.Tensor,
    gradient: torch.Tensor,
    state: Planes,
    terms: Terms,
    spare: torch.Tensor,
    root: Callable[..., object],
) -> None:
    """For a device, whose fused kernel rounds otherwise. It overwrites `gradient` and `spare`.

    Each line rounds once, just where `fused` does. `root` is a correctly rounded `torch.sqrt`.
    """
    moment, square = state[MOMENT], state[SQUARE]
    if terms.maximize:
        gradient.neg_()
    if terms.weight_decay:
        weights.mul_(1 - terms.lr * terms.weight_decay)
    torch.sub(gradient, moment, out=spare)
    if (pull := np.float32(1 - terms.beta1)) < 0.5:
        moment.add_(spare, alpha=float(pull))
    else:
        torch.add(gradient, spare, alpha=float(pull - np.float32(1)), out=moment)
    torch.mul(gradient, 1 - terms.beta2, out=spare)
    square.mul_(terms.beta2).addcmul_(spare, gradient)
    root(
        torch.maximum(state[PEAK], square, out=state[PEAK]) if PEAK in state else square, out=spare
    )
    # A tensor, since CUDA would multiply by a plain number's reciprocal.
    spare.div_(gradient[0].fill_(math.sqrt(1 - terms.beta2**terms.step))).add_(terms.eps)
    torch.mul(moment, -terms.lr / (1 - terms.beta1**terms.step), out=gradient)
    weights.add_(gradient.div_(spare))


def follow_weights(
    master: torch.Tensor,
    weights: torch.Tensor,
    rounded: torch.Tensor,
    wide: torch.Tensor,
    mask: torch.Tensor,
) -> None:
    """What the job has written to 16-bit weights since the last step replaces their masters.

    `rounded` is the masters in the weights' dtype. `wide` and `mask` are overwritten.
    """
    torch.eq(rounded.view(torch.int16), weights.view(torch.int16), out=mask)
    torch.where(mask, master, wide.copy_(weights), out=master)
