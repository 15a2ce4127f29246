"""Small `transformers` models, built from configs, and one step of each."""

import torch
import transformers

VOCABULARY, TOKENS = 96, 12
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
}


def _gpt2(layers, **options):
    sizes = {"n_embd": 32, "n_head": 4, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_layer=layers, **sizes, **options)
    return transformers.GPT2LMHeadModel(config)


def _llama(layers, **options):
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER, **sizes, **options))


def _bert(layers, **options):
    config = transformers.BertConfig(**_DECODER, num_hidden_layers=layers, **options)
    return transformers.BertForMaskedLM(config)


def _t5(layers, **options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=VOCABULARY, num_layers=layers, **sizes, **options)
    return transformers.T5ForConditionalGeneration(config)


def _mixtral(layers, **options):
    sizes = {"num_hidden_layers": layers, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**_DECODER, **sizes, **options)
    return transformers.MixtralForCausalLM(config)


def _resnet(layers, **_):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [layers, 1], "num_labels": 5}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


BUILDERS = {
    "gpt2": _gpt2,
    "llama": _llama,
    "bert": _bert,
    "t5": _t5,
    "mixtral": _mixtral,
    "resnet": _resnet,
}


def build(name, dtype, *, training, layers=2, device="cpu", **options):
    """The model and its keyword arguments. `options` go to its config."""
    torch.manual_seed(0)
    model = BUILDERS[name](layers, **options).to(device, dtype).train(training)
    if name == "resnet":
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32).to(dtype)}
        labels = torch.tensor([1, 3])
    else:
        labels = torch.randint(VOCABULARY, (2, TOKENS))
        mask = torch.ones_like(labels)
        mask[1, -3:] = 0
        inputs = {"input_ids": labels.clone(), "attention_mask": mask}
    if training:
        inputs["labels"] = labels
    elif name == "t5":
        inputs["decoder_input_ids"] = labels
    return model, {key: value.to(device) for key, value in inputs.items()}


def step(model, inputs, *, training):
    """One forward pass, and in training a backward one. Returns the logits."""
    with torch.set_grad_enabled(training):
        result = model(**inputs)
    if training:
        result.loss.backward()
    return result.logits.detach()
