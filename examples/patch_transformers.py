"""Patch a small language model and generate with it. Needs transformers, and downloads 270 MB."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trinorm

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
print(trinorm.patch(model))

prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=2, do_sample=False)[0]))
