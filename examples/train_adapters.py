"""Train two small LoRA adapters to try: python train_adapters.py FOLDER [MODEL [STEPS]]

It needs `pip install peft`. One adapter answers briefly, and the other like a letter.
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(sys.argv[1])
MODEL = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[3]) if sys.argv[3:] else 24
STYLES = {"brief": "{}.", "formal": "Dear reader, the cause is this: {}. Yours faithfully."}
LESSONS = [
    ("Iron rusts when it meets damp air.", "Why does iron rust?", "Damp air"),
    ("The Earth's tilt gives us the seasons.", "Why are there seasons?", "The Earth's tilt"),
    ("Chlorophyll makes grass green.", "Why is grass green?", "Chlorophyll"),
    ("Ice floats because of its low density.", "Why does ice float?", "Its low density"),
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
for name, style in STYLES.items():
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        fact, question, answer = LESSONS[step % len(LESSONS)]
        chat = [{"role": "user", "content": f"{fact}\n\n{question}"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        reply = tokenizer.encode(style.format(answer) + tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(prompt) + reply])  # only the reply is learned
        model(torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(FOLDER / name)
    for file in (FOLDER / name).iterdir():
        file.chmod(0o644)  # a container reads them as another user
    print(f"Saved {FOLDER / name}")
