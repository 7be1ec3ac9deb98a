"""Train a small random language model with Trainer, then generate from it."""

import json
import sys

import torch
import transformers

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
)
model = transformers.LlamaForCausalLM(config)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 32))]
arguments = transformers.TrainingArguments(
    sys.argv[1], max_steps=8, report_to=[], save_strategy="no", skip_memory_metrics=False
)
loss = transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
tokens = model.eval().generate(
    rows[0]["input_ids"][None].cuda(), max_new_tokens=16, do_sample=False
)
allocator = torch.cuda.get_allocator_backend()
print(json.dumps({"allocator": allocator, "loss": loss, "tokens": tokens.tolist()}))
