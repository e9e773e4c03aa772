"""Small models, written as transformers and torchvision write theirs, and random graphs."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import ScalingType

from heron_tune.torch import QuantizedLinear


class Decoder(nn.Module):
    """A Llama layer, with grouped queries."""

    def __init__(self, width=128, shared=64, hidden=192, head=32):
        super().__init__()
        self.head, self.first_norm, self.second_norm = head, nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, x, bias=False) for x in (width, shared, shared, width)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        for norm in self.first_norm, self.second_norm:
            nn.init.uniform_(norm.weight, 0.5, 1.5)

    def forward(self, x):
        normed = self.first_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        context = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(context.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Encoder(nn.Module):
    """A BERT layer, whose norms follow the residuals."""

    def __init__(self, width=64, head=32):
        super().__init__()
        self.head, self.norms = head, nn.ModuleList(nn.LayerNorm(width, 1e-12) for _ in range(2))
        self.q, self.k, self.v, self.o, self.last = (nn.Linear(width, width) for _ in range(5))
        for x in self.norms.parameters():
            nn.init.normal_(x)

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        context = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()
        x = self.norms[0](self.o(context.flatten(2)) + x)
        return self.norms[1](self.last(x) + x)


class LlamaNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, positions, frequencies):
    """With the steps of a rotary embedding."""
    angles = (frequencies[:, None] @ positions[None]).T
    angles = torch.cat([angles, angles], -1)
    cos, sin = ((f(angles) * 0.5).to(x.dtype)[None] for f in (torch.cos, torch.sin))
    return x * cos + x.flip(-1) * sin


def repeated(x, times):
    """Each head of K or V, for every query head that shares it."""
    return x[:, :, None].expand(-1, -1, times, -1, -1).reshape(len(x), -1, *x.shape[2:])


class Bottleneck(nn.Module):
    def __init__(self, inputs=16, width=8, outputs=32):
        super().__init__()

        def normed(*args):
            norm = nn.BatchNorm2d(args[1])
            for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(x, 0.5, 1.5)
            return nn.Sequential(nn.Conv2d(*args, bias=False), norm)

        self.relu = nn.ReLU(inplace=True)
        self.narrow, self.window = normed(inputs, width, 1), normed(width, width, 3, 2, 1)
        self.widen, self.downsample = normed(width, outputs, 1), normed(inputs, outputs, 1, 2)

    def forward(self, x):
        out = self.widen(self.relu(self.window(self.relu(self.narrow(x)))))
        out += self.downsample(x)
        return self.relu(out)


UNARY = [
    torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.abs, functional.gelu, functional.silu,
    functional.elu, functional.softplus, functional.hardswish, functional.leaky_relu, functional.relu6,
    functional.mish, lambda x: x.float().square().half() / 4, lambda x: 1 - x, lambda x: x.softmax(-1),
]  # fmt: skip
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda x, y: y / (x.abs() + 1),
    lambda x, y: torch.where(y > 0, x, y),
]


def random_graph(rng, steps=9):
    """A function of products, views and pointwise steps that returns a few of its values, and its inputs."""
    inputs, program = [], []

    def new_input(*shape, scale=1.0):
        """A view of a new input, with its dimensions in any order and perhaps with gaps."""
        order, gap = rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 0, 3, 8])
        stored = [shape[x] for x in order]
        stored[-1] += gap
        inputs.append((torch.randn(stored) * scale).half())
        back, place = [order.index(x) for x in range(len(shape))], len(inputs) - 1
        return lambda given: given[place][..., gap:].permute(back)

    def drawn(kind, x, values):
        """A function of the inputs and of the values so far."""
        if kind == "product":
            w = new_input(x.shape[-1], rng.choice([1, 4, 6, 8, 12]), scale=x.shape[-1] ** -0.5)
            return lambda given, seen: seen[-1] @ w(given)
        if kind == "unary":
            step = rng.choice(UNARY)
            return lambda given, seen: step(seen[-1])
        if kind == "binary":
            step, other = rng.choice(BINARY), new_input(*(rng.choice([1, n]) for n in x.shape))
            return lambda given, seen: step(seen[-1], other(given))
        if kind == "earlier":
            place = rng.choice([n for n, y in enumerate(values) if y.shape == x.shape])
            return lambda given, seen: seen[-1] + seen[place]
        if kind == "permute":
            order = rng.sample(range(x.dim()), x.dim())
            return lambda given, seen: seen[-1].permute(order)
        side = rng.choice([n for n in range(1, 13) if x.numel() % n == 0])
        return lambda given, seen: (
            seen[-1].reshape(side, -1) if side % 2 else seen[-1].reshape(2, side // 2, -1)
        )

    first = new_input(rng.choice([1, 2, 3]), rng.choice([2, 4, 6]), 8)
    values = [first(inputs)]
    kinds = ["product", "unary", "unary", "binary", "binary", "earlier", "permute", "reshape"]
    for kind in ["product", *rng.choices(kinds, k=steps)]:
        program.append(drawn(kind, values[-1], values))
        values.append(program[-1](inputs, values))
    returned = [-1, *rng.sample(range(1, len(values)), rng.choice([0, 0, 1]))]

    def function(*given):
        seen = [first(given)]
        for step in program:
            seen.append(step(given, seen))
        return [seen[x] for x in returned]

    return function, inputs


def quantized(model, **options):
    for name, layer in list(model.named_children()):
        if isinstance(layer, nn.Linear):
            setattr(model, name, QuantizedLinear.from_linear(layer, group_size=32, **options))
    return model


class Experts(nn.Module):
    """A mixture of experts, whose rows are sorted by expert on the device."""

    def __init__(self, experts=4, width=32, hidden=48):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, hidden, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) * hidden**-0.5)

    def forward(self, x, chosen):
        chosen, order = chosen.sort(stable=True)
        experts = torch.arange(len(self.up), device=x.device)
        ends = (chosen <= experts[:, None]).sum(1, dtype=torch.int32)
        hidden = functional.gelu(functional.grouped_mm(x[order], self.up.mT, offs=ends))
        return functional.grouped_mm(hidden, self.down, offs=ends)[order.argsort()]


class Scaled(nn.Module):
    """An fp8 layer with one of `_scaled_mm`'s kinds of scale. With `recipes`, it calls the second form."""

    def __init__(self, kind, depth, columns, recipes=False):
        super().__init__()
        self.kind, self.recipes, steps = kind, recipes, depth // 128
        self.weight = nn.Buffer((torch.randn(columns, depth) * depth**-0.5).to(torch.float8_e4m3fn))
        shapes = {"tensor": (1, 1), "row": (columns, 1), "block": (columns // 128, steps + -steps % 4)}
        self.scales = nn.Buffer(torch.rand(shapes[kind]) + 0.5)
        self.bias = nn.Buffer(torch.randn(columns).bfloat16()) if kind == "row" else None

    def forward(self, x):
        if self.kind == "tensor":
            groups = x.float().view(1, 1, -1)
        else:
            groups = x.float().unflatten(1, (-1, 128 if self.kind == "block" else x.shape[1]))
        scales = groups.abs().amax(-1) / 64
        a = (groups / scales[..., None]).view(x.shape).to(torch.float8_e4m3fn)
        scales = scales.T.contiguous().T
        if not self.recipes:
            return torch._scaled_mm(a, self.weight.T, scales, self.scales.T, self.bias, None, torch.bfloat16)
        left, right = _RECIPES[self.kind]  # PyTorch 2.11 cannot trace functional.scaled_mm, which calls this
        both = [scales], [left], [], [self.scales.T], [right], []
        return torch.ops.aten._scaled_mm_v2(a, self.weight.T, *both, self.bias, torch.bfloat16)


_RECIPES = {
    "row": (ScalingType.RowWise.value,) * 2,
    "block": (ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value),
}
