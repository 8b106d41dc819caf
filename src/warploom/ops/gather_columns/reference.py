"""`gather_columns` in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import pad

from warploom.primitives.reference import normalize, widen


def gather_columns(
    x: Tensor, orders: Tensor, topk_ids: Tensor | None, first_expert: int, norm: Tensor | None, eps: float, out: Tensor
) -> None:
    values = pad(widen(x) if norm is None else normalize(widen(x), norm, eps), (1, 0))
    columns = orders.expand(len(x), -1) if topk_ids is None else _of_experts(orders, topk_ids - first_expert)
    out.copy_(values.gather(1, columns.long() + 1).view(out.shape))


def _of_experts(orders: Tensor, experts: Tensor) -> Tensor:
    return pad(orders, (0, 0, 1, 1), value=-1)[experts.clamp(-1, len(orders)) + 1].flatten(1)
