"""Linear layers that do not learn, on the integer kernels, forward and backward."""

from typing import Any

import torch

from typedraft.engine.kernels.cpu import abi
from typedraft.engine.kernels.cpu.packing import Panels
from typedraft.engine.kernels.cpu.products import Products
from typedraft.engine.kernels.interface import Precision
from typedraft.engine.limits import thread_count

FORWARD: Precision = "int8"
BACKWARD: Precision = "int5"
"""A gradient is noisy anyway, and so few bits multiply twice as fast on some processors."""


def open_products(device: torch.device, lanes: int = 1) -> Products | None:
    """None where torch's own products are the faster, or the only ones."""
    usable = abi.usable_instruction_sets() if device.type == "cpu" else []
    return (
        Products(usable[0], max(thread_count() // lanes, 1))
        if usable and usable[0] != "portable"
        else None
    )


class FrozenLinear(torch.nn.Module):
    def __init__(self, layer: Any, products: Products) -> None:
        super().__init__()
        weights = layer.weight.detach().float()
        self.products = products
        self.matrix = products.pack(weights.numpy(), FORWARD)
        self.transposed = products.pack(weights.T.contiguous().numpy(), BACKWARD)
        self.bias = None if layer.bias is None else layer.bias.detach().float()

    @staticmethod
    def suits(layer: Any) -> bool:
        return type(layer) is torch.nn.Linear and not any(n % abi.PANEL for n in layer.weight.shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = _Product.apply(x, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias

    def multiply(self, x: torch.Tensor, matrix: Panels) -> torch.Tensor:
        out = torch.empty(*x.shape[:-1], matrix.outputs)
        rows = x.detach().reshape(-1, matrix.inputs).contiguous()
        self.products.multiply(rows.numpy(), matrix, out.view(-1, matrix.outputs).numpy())
        return out


class AdaptedLinear(torch.nn.Module):
    """Takes the place of one of PEFT's layers, whose weights it shares, with fewer passes over the
    rows."""

    def __init__(self, layer: Any, products: Products) -> None:
        super().__init__()
        assert layer.scaling["default"] == 1
        self.frozen = FrozenLinear(layer.base_layer, products)
        self.lora_A, self.lora_B = layer.lora_A, layer.lora_B

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        y: torch.Tensor = _AdaptedProduct.apply(x, down, up, self.frozen)  # type: ignore[no-untyped-call]
        return y if self.frozen.bias is None else y + self.frozen.bias


class _AdaptedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, layer: FrozenLinear
    ) -> torch.Tensor:
        rows, y = x.flatten(0, -2), layer.multiply(x, layer.matrix)
        y.flatten(0, -2).addmm_(narrow := rows @ down.T, up.T)
        context.layer = layer
        context.save_for_backward(rows, narrow, down, up)
        return y

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, narrow, down, up = context.saved_tensors
        pull, of_x = (flat := gradient.flatten(0, -2)) @ up, None
        if context.needs_input_grad[0]:
            of_x = context.layer.multiply(gradient, context.layer.transposed)
            of_x.flatten(0, -2).addmm_(pull, down)
        return of_x, pull.T @ rows, (narrow.T @ flat).T.contiguous(), None


class _Product(torch.autograd.Function):
    """It need not keep its input, since the weights get no gradient."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: FrozenLinear) -> torch.Tensor:
        context.layer = layer
        return layer.multiply(x, layer.matrix)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.layer.multiply(gradient, context.layer.transposed), None
