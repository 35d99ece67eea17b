"""Train a small transformers Mamba model on one sentence, and let it recite that, through ssmkernels.

pip install transformers
python examples/transformers_mamba.py
"""

import torch
from transformers import MambaConfig, MambaForCausalLM

import ssmkernels.compat

SENTENCE = b"A selective scan keeps what matters and forgets the rest. "
PROMPT_LENGTH = 11


def main() -> None:
    ssmkernels.compat.install()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = MambaForCausalLM(MambaConfig(vocab_size=256, hidden_size=64, num_hidden_layers=2)).to(device)
    tokens = torch.tensor([list(2 * SENTENCE)], device=device)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model.train()
    for step in range(1, 61):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    model.eval()
    generated = model.generate(tokens[:, :PROMPT_LENGTH], max_length=len(SENTENCE), do_sample=False)
    print(bytes(generated[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
