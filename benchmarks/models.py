"""Five public models with random weights, as transformers and torchvision build them, and their inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# No input is padded. While it is traced, transformers would build a mask all the same, and with that mask
# PyTorch runs attention unfused. An implementation that is registered without a mask function gets none.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
COMMON = {"attn_implementation": "unmasked", "use_cache": False}


def llama(**options: Any) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | heads | COMMON | options)
    ).bfloat16()


def _tokens(*shape: int) -> Any:
    return torch.randint(1000, 30000, shape)


def _resnet() -> tuple[Any, Any]:
    model, images = torchvision.models.resnet50(), torch.randn(16, 3, 224, 224)
    last = torch.channels_last
    return model.half().to(memory_format=last), images.half().to(memory_format=last)


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "bert": lambda: (transformers.BertModel(transformers.BertConfig(**COMMON)).half(), _tokens(8, 128)),
    "gpt2": lambda: (transformers.GPT2LMHeadModel(transformers.GPT2Config(**COMMON)).half(), _tokens(1, 256)),
    "llama-decode": lambda: (llama(), _tokens(16, 1)),
    "llama-prefill": lambda: (llama(), _tokens(1, 1024)),
    "resnet50": _resnet,
}
