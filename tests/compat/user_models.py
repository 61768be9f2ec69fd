"""Models as users would write them, for ``--model module:factory``."""

import torch
from torch import nn


def language_model():
    return nn.Sequential(nn.Embedding(29, 7), nn.Dropout(0.5), nn.Linear(7, 29))


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(3, 5, 3)
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, left, right):
        return (self.temperature * (self.encoder(left) - self.encoder(right))).tanh().square().mean()


def with_samples():
    return Contrastive(), {"left": torch.randn(9, 3, 6), "right": torch.randn(9, 3, 6)}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def noisy():
    return Noisy(3, 3)


class Cancelling(nn.Linear):
    def forward(self, x):
        return (super().forward(x) + 300) - 300


def cancelling():
    return nn.Sequential(Cancelling(3, 3), nn.Linear(3, 2))


def too_large():
    return nn.Linear(3000, 3000)


def broken():
    raise ValueError("no such layer")


def no_model():
    return 3


def no_hint():
    return Contrastive()


SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def ragged_samples():
    tokens = torch.randint(2, 60, (64, 12))
    labels = tokens.masked_fill(torch.arange(12) <= torch.arange(64).view(-1, 1) * 5 % 9, -100)
    return {"input_ids": tokens, "labels": labels}


def masked_prompts():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SIZES)), ragged_samples()


class Tagger(nn.Sequential):
    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(super().forward(input_ids).transpose(1, 2), labels)


def ragged_tagger():
    return Tagger(nn.Embedding(60, 5), nn.Linear(5, 60)), ragged_samples()


def balanced_experts():
    """With the default kernel for experts, which has no float64."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    experts = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, **experts, output_router_logits=True))


class Awkward(nn.Module):
    """Dropout by calls, a router whose scores tie in 16 bits, and a tower that never runs."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 4), nn.Linear(6, 4)
        self.tower = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    def forward(self, x):
        x = nn.functional.dropout(x, 0.5)
        x = x + nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.5)[:, 0]
        return self.experts(x).gather(-1, (self.router(x) + 300).topk(2).indices).sum(-1, keepdim=True)
