"""Greedy decoding of a Llama with a static KV cache, under the heron_tune backend and plain torch.compile.

Both sides are frozen, have the same attention, and replay one CUDA graph for each token. In int4, the peer's
layers call `_weight_int4pack_mm` on the same weights. Each configuration has a process of its own. They
compile side by side, and take turns at the GPU.
"""

import argparse
import contextlib
import copy
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import sdpa_mask

from heron_tune.quantization.pytorch import unpack
from heron_tune.support.files import replace_files
from heron_tune.torch import QuantizedLinear
from heron_tune.torch.outcomes import Report

from .models import llama
from .turns import TunedInTurn, compiled_but_not_run, launched, turn, turn_to_measure
from .whole_models import kernel_times

CONFIGURATIONS = ("int4-1", "int4-16", "bf16-1", "bf16-16")  # the weights and the batch
# Inductor's options, for both sides. The stock variant has transformers' own attention.
VARIANTS: dict[str, dict[str, Any]] = {"plain": {}, "dependent": {"triton.enable_pdl": True}, "stock": {}}
GROUP = 128
STEPS, ROUNDS = 64, 9  # tokens in a timing, and timings of each side in alternation
CHECKED_STEPS, AGREEMENT = 4, 0.05  # in norm, against the same model in fp32
ARGMAX_RUN = 256  # Inductor gives a row's argmax to a single block, so it is taken in two steps


def folded_attention(_: Any, query: Any, key: Any, value: Any, mask: Any, **__: Any) -> tuple[Any, None]:
    """The query heads that share a KV head are that head's queries."""
    queries = query[:, :, 0].unflatten(1, (key.shape[1], -1))
    return scaled_dot_product_attention(queries, key, value, mask).flatten(1, 2)[:, None], None


def grouped_attention(_: Any, query: Any, key: Any, value: Any, mask: Any, **__: Any) -> tuple[Any, None]:
    return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2), None


# Unlike transformers' own, none of these repeats the cache for each query head.
ATTENTIONS: dict[str, tuple[Callable[..., Any], Any]] = {
    "folded_efficient": (folded_attention, SDPBackend.EFFICIENT_ATTENTION),
    "folded_cudnn": (folded_attention, SDPBackend.CUDNN_ATTENTION),
    "grouped_cudnn": (grouped_attention, SDPBackend.CUDNN_ATTENTION),
}
for _name, (_attention, _) in ATTENTIONS.items():
    transformers.AttentionInterface.register(_name, _attention)
    transformers.AttentionMaskInterface.register(_name, sdpa_mask)


def attention_times(config: Any, batch: int, context: int) -> dict[str, float]:
    """The microseconds of each attention that this PyTorch can run."""
    query = torch.randn(batch, config.num_attention_heads, 1, config.head_dim).bfloat16()
    cache = torch.randn(2, batch, config.num_key_value_heads, context, config.head_dim).bfloat16()
    mask, times = query.new_zeros(batch, 1, 1, context), {}
    for name, (attention, kernel) in ATTENTIONS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(kernel):
            graph = captured(functools.partial(attention, None, query, *cache, mask), STEPS)
            times[name] = min(microseconds(graph.replay) for _ in range(ROUNDS)) / STEPS
    return times


class Int4Pack(nn.Module):  # type: ignore[misc]
    """A QuantizedLinear's weights, for PyTorch's own int4 kernel."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        codes, scales, _ = unpack(layer.layout, layer.words, layer.scales)
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
        self.words = nn.Buffer(torch._convert_weight_to_int4pack(pairs, 8))
        self.scales = nn.Buffer(torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous())

    def forward(self, x: Any) -> Any:
        rows = torch._weight_int4pack_mm(x.flatten(0, -2), self.words, GROUP, self.scales)
        return rows.unflatten(0, x.shape[:-1])


def random_int4(linear: Any) -> Any:
    """Scales of either sign give the weights a mean of zero, and their size is that of transformers' own."""
    layer = QuantizedLinear(
        linear.in_features, linear.out_features, False, group_size=GROUP, dtype=torch.bfloat16
    )
    layer.words.view(torch.uint8).random_()
    layer.scales.normal_(0, 0.02 / 4.6)
    return layer


def in_fp32(layer: Any) -> Any:
    linear = nn.Linear(layer.in_features, layer.out_features, False, "meta")
    linear.weight = nn.Parameter(layer.weight.float())
    return linear


def with_layers(model: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy with each Linear converted, the head too."""
    layers = (x for x in model.modules() if isinstance(x, nn.Linear | QuantizedLinear))
    return copy.deepcopy(model, {id(x): convert(x) for x in layers})


class Decoder:
    """A model with a cache, which holds random keys and values before the positions that are decoded."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        config, random = model.config, torch.Generator(model.device).manual_seed(0)
        self.model, self.cache = model, transformers.StaticCache(config, max_cache_len=context)
        self.cache.early_initialization(
            batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device
        )
        for tensor in (x for layer in self.cache.layers for x in (layer.keys, layer.values)):
            tensor.copy_(torch.randn(tensor.shape, generator=random).bfloat16())
        self.prompt = torch.randint(config.vocab_size, (CHECKED_STEPS, batch, 1), generator=random)
        self.tokens, self._start = self.prompt[0].clone(), context - STEPS
        self.rewind()

    def step(self) -> Any:
        """Leaves the next tokens in `tokens`, and returns the logits."""
        logits = self.model(self.tokens, past_key_values=self.cache, use_cache=True).logits
        best, places = logits.unflatten(-1, (-1, ARGMAX_RUN)).max(-1)
        run = best.argmax(-1, keepdim=True)
        self.tokens.copy_((run * ARGMAX_RUN + places.gather(-1, run))[..., 0])
        return logits

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self._start)

    def logits_of_the_prompt(self, step: Callable[[], Any]) -> Any:
        """Every side is given the same tokens, as the last bits of a logit can change an argmax."""
        self.rewind()
        found = []
        for tokens in self.prompt:
            self.tokens.copy_(tokens)
            found.append(logits := step().float().clone())
            assert torch.equal(logits.gather(-1, self.tokens[..., None]), logits.amax(-1, keepdim=True))
        return torch.stack(found)


class Replayed:
    """A compiled step in a CUDA graph."""

    def __init__(self, decoder: Decoder, step: Callable[[], Any]) -> None:
        self.decoder, outputs = decoder, []
        self.graph = captured(lambda: outputs.append(step()))
        self._logits = outputs[-1]

    def __call__(self) -> Any:
        self.graph.replay()
        return self._logits

    def microseconds_a_step(self) -> float:
        self.decoder.rewind()
        return microseconds(lambda: [self() for _ in range(STEPS)]) / STEPS

    def kernels(self) -> dict[str, tuple[int, float]]:
        self.decoder.rewind()
        return kernel_times(self.graph)


def captured(call: Callable[[], Any], times: int = 1) -> Any:
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        for _ in range(times):
            call()
    return graph


def microseconds(call: Callable[[], Any]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3


class Configuration:
    """Both sides' models, and the logits that they should give."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        weights, batch = name.split("-")
        self._arguments, self._batch = arguments, int(batch)
        with turn(arguments.out), torch.device(arguments.device):
            model = peer = llama(attn_implementation="sdpa").eval()
            self.attention_us = attention_times(model.config, self._batch, arguments.context)
            if weights == "int4":
                model = with_layers(model, random_int4)
                peer = with_layers(model, Int4Pack)
            models = with_layers(model, in_fp32).float(), model, peer
            plain, *sides = (Decoder(x, self._batch, arguments.context) for x in models)
            self._exact = plain.logits_of_the_prompt(plain.step)
        self._decoders = dict(zip(("ours", "peer"), sides, strict=True))

    def compared(self, variant: str) -> dict[str, Any]:
        folder, options, attention = self._arguments.out, VARIANTS[variant], "sdpa"
        if variant != "stock":
            attention = self._arguments.attention or min(self.attention_us, key=self.attention_us.__getitem__)
        for decoder in self._decoders.values():
            decoder.model.config._attn_implementation = attention
            decoder.rewind()

        torch.compiler.reset()
        ours = TunedInTurn({"time_budget": self._arguments.seconds, "freeze": True, **options}, folder)
        peer = functools.partial(compile_fx, config_patches=options)
        with sdpa_kernel(ATTENTIONS[attention][1]) if attention in ATTENTIONS else contextlib.nullcontext():
            steps = {"ours": compiled_but_not_run(self._decoders["ours"].step, ours)}
            with torch._inductor.config.patch(freezing=True):
                steps["peer"] = compiled_but_not_run(self._decoders["peer"].step, peer)
            with turn_to_measure(folder):
                found = self._measured({x: Replayed(self._decoders[x], step) for x, step in steps.items()})
        print(products := Report.of(ours.outcomes), flush=True)
        return found | {
            "attention": attention,
            "tuning_and_racing_seconds": ours.seconds,
            "products": products,
        }

    def _measured(self, sides: dict[str, Replayed]) -> dict[str, Any]:
        logits = {side: x.decoder.logits_of_the_prompt(x) for side, x in sides.items()}
        errors = {side: float((x - self._exact).norm() / self._exact.norm()) for side, x in logits.items()}
        laps = [[x.microseconds_a_step() for x in sides.values()] for _ in range(ROUNDS)]
        times = dict(zip(sides, map(statistics.median, zip(*laps, strict=True)), strict=True))
        return {
            "ratio": times["peer"] / times["ours"],
            "tokens_a_second": {side: self._batch / us * 1e6 for side, us in times.items()},
            "us": times,
            "error": errors,
            "is_right": all(x < AGREEMENT for x in errors.values()),
            "kernels": {side: x.kernels() for side, x in sides.items()},
        }


def in_this_process(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        configuration, variants = Configuration(name, arguments), {}
        about = {"device": torch.cuda.get_device_name(), "attention_us": configuration.attention_us}
        for variant in arguments.variant:
            found = variants[variant] = configuration.compared(variant)
            text = json.dumps(about | {"variants": variants}, indent=1)
            replace_files({arguments.out / f"{name}.json": text + "\n"})
            figures = {key: x for key, x in found.items() if key not in ("products", "kernels")}
            print(name, variant, json.dumps(figures), flush=True)


def started(name: str, arguments: argparse.Namespace) -> subprocess.Popen[bytes]:
    (arguments.out / f"{name}.json").unlink(missing_ok=True)
    words, library = [*sys.argv[1:], "--only", name], arguments.library or arguments.out / "cache"
    return launched("benchmarks.decoding", words, library, len(arguments.configuration))


def parsed(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configuration", nargs="+", choices=CONFIGURATIONS, default=CONFIGURATIONS)
    parser.add_argument("--seconds", type=float, default=25, help="of tuning, for each configuration")
    parser.add_argument("--context", type=int, default=256, help="the positions in the cache")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=["plain", "dependent"])
    parser.add_argument("--attention", choices=ATTENTIONS, help="by default the fastest")
    parser.add_argument("--out", type=Path, default=Path("out/decoding"))
    parser.add_argument("--library", type=Path, help="a cache folder to reuse; by default OUT/cache")
    parser.add_argument("--only", choices=CONFIGURATIONS, help=argparse.SUPPRESS)
    parser.add_argument("--device", default="cuda", help=argparse.SUPPRESS)
    arguments = parser.parse_args(words)
    if arguments.context < STEPS:
        parser.error(f"--context must be at least {STEPS}, the steps that are timed")
    return arguments


def main() -> None:
    arguments = parsed()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.only:
        return in_this_process(arguments.only, arguments)

    for process in [started(x, arguments) for x in arguments.configuration]:
        process.wait()
    paths = {x: arguments.out / f"{x}.json" for x in arguments.configuration}
    found = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    about = {"format": 1, "torch": torch.__version__, "transformers": transformers.__version__}
    about |= {key: getattr(arguments, key) for key in ("seconds", "context")}
    replace_files(
        {arguments.out / "decoding.json": json.dumps(about | {"configurations": found}, indent=1) + "\n"}
    )
    right = {name: [x for x in found[name]["variants"].values() if x["is_right"]] for name in found}
    for name in filter(right.get, right):
        ours, peer = (max(x["tokens_a_second"][side] for x in right[name]) for side in ("ours", "peer"))
        print(f"{name}, each at its best: {ours:,.0f} against {peer:,.0f} tokens/s, {ours / peer:.2f}x")
    if failed := [name for name in paths if len(right.get(name, ())) < len(set(arguments.variant))]:
        sys.exit(f"A variant failed, or gave wrong logits, in: {', '.join(failed)}")
    return None


if __name__ == "__main__":
    main()
