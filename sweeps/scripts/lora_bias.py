"""Train a LoRA adapter together with the biases of the layers that it adapts."""

import peft
import torch
import transformers

transformers.set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
base = transformers.Qwen2ForCausalLM(
    transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
)
model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], bias="lora_only"))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
for ids in torch.utils.data.DataLoader(torch.randint(3, 64, (16, 12)), batch_size=4):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("out")
