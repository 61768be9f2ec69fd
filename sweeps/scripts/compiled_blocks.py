"""Compile each block of a model, train it and save it."""

import sys

import torch
import transformers

transformers.set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(num_attention_heads=4, use_cache=False, **sizes)
)
for index, block in enumerate(model.model.layers):
    if "--in-place" in sys.argv:
        block.compile(backend="eager")
    else:
        model.model.layers[index] = torch.compile(block, backend="eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for ids in torch.utils.data.DataLoader(torch.randint(3, 64, (16, 12)), batch_size=4):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("out")
