"""Runs small random transformers models and saves what they give. `install()` lasts, so this is a script.

Its argument is a folder. Under `python -m ssmkernels.compat` it writes early.pt there. Otherwise it writes
plain.pt, installs, and writes late.pt.
"""

import sys
from pathlib import Path

import torch
import transformers

import ssmkernels

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
MAMBA = {**SIZES, "state_size": 4, "use_bias": True, "tie_word_embeddings": False}
HYBRID = {**SIZES, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "mamba": lambda: transformers.MambaConfig(**MAMBA),
    "mamba_padded": lambda: transformers.MambaConfig(**MAMBA),
    "mamba_hooked": lambda: transformers.MambaConfig(**MAMBA),
    "falcon_mamba": lambda: transformers.FalconMambaConfig(**MAMBA),
    "mamba2": lambda: transformers.Mamba2Config(**MAMBA, num_heads=4, head_dim=8, n_groups=2, chunk_size=8),
    "jamba": lambda: transformers.JambaConfig(
        **HYBRID, attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1
    ),
    "zamba": lambda: transformers.ZambaConfig(
        **HYBRID | {"num_hidden_layers": 4}, attn_layer_period=2, attn_layer_offset=0, n_mamba_heads=2
    ),
}


def probe(name, calls):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    with torch.no_grad():
        for parameter in model.parameters():  # Biases start at zero, where losing one would not show.
            parameter += 0.1 * torch.randn_like(parameter)
    tokens = torch.randint(3, 40, (2, 19))
    mask = (torch.arange(19) >= torch.tensor([[0], [5]])).long() if name == "mamba_padded" else None
    if name == "mamba_hooked":
        model.backbone.layers[0].mixer.x_proj.register_forward_hook(lambda _, __, out: 2 * out)

    def check_mode(*_):  # Another thread could look at any moment.
        assert all(module.training == model.training for module in model.modules())

    for key, module in model.named_modules():
        if key.endswith("in_proj"):
            module.register_forward_hook(check_mode)

    calls.clear()
    trained = model.train()(tokens, attention_mask=mask, labels=tokens, use_cache=False)
    trained.loss.backward()
    training_calls = set(calls)

    calls.clear()
    generated = model.eval().generate(
        tokens,
        attention_mask=torch.ones_like(tokens) if mask is None else mask,
        max_new_tokens=5,
        eos_token_id=None,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {
        "logits": trained.logits.detach(),
        "gradients": {key: p.grad for key, p in model.named_parameters() if p.grad is not None},
        "took_shortcut": ("mamba_inner_fn", None) in training_calls,
        "training_calls": training_calls - {("mamba_inner_fn", None)},
        "generating_calls": set(calls),
        "generated": generated.sequences,
        "generated_logits": torch.stack(generated.logits),
    }


def watch_calls():
    """A set that collects each op that runs, with its back end."""
    calls, choose, mix = set(), ssmkernels.backends.choose, ssmkernels.ops.mamba_inner.mix

    def choose_and_note(op, *arguments):
        calls.add((op, chosen := choose(op, *arguments)))
        return chosen

    def mix_and_note(*arguments, **keywords):
        calls.add(("mamba_inner_fn", None))
        return mix(*arguments, **keywords)

    ssmkernels.backends.choose, ssmkernels.ops.mamba_inner.mix = choose_and_note, mix_and_note
    return calls


if __name__ == "__main__":
    calls = watch_calls()
    for stage in ["early"] if "mamba_ssm" in sys.modules else ["plain", "late"]:
        torch.save({name: probe(name, calls) for name in CONFIGS}, Path(sys.argv[1], f"{stage}.pt"))
        ssmkernels.compat.install()
