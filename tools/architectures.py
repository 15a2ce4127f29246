"""Small `transformers` models, built from configs, and one step of each."""

import torch
import transformers

VOCABULARY, TOKENS = 96, 12

_TASKS = {
    "CausalLM": """
        gpt2 llama mixtral mistral qwen2 qwen3 gemma gemma2 phi phi3 gpt_neox gptj opt bloom
        falcon olmo2 starcoder2 stablelm granite cohere gpt_bigcode qwen3_moe mpt
    """,
    "MaskedLM": "bert roberta albert distilbert electra deberta-v2 mpnet modernbert",
    "Seq2SeqLM": "t5 bart pegasus",
    "ImageClassification": "resnet vit convnext poolformer regnet",
}
TASKS = {name: task for task, names in _TASKS.items() for name in names.split()}

# Each config takes those of these fields that it has.
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "word_embed_proj_dim": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "hidden_dim": 48,
    "ffn_dim": 48,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "d_ff": 48,
    "num_attention_heads": 4,
    "decoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rotary_dim": 4,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 32,
    "embedding_size": 8,
    "image_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "cls_token_id": 1,
    "sep_token_id": 2,
}
_LAYERS = ("num_hidden_layers", "decoder_layers", "num_decoder_layers")


def _config(name, layers, options):
    kind = transformers.CONFIG_MAPPING[name]
    wanted = {**_SMALL, **dict.fromkeys(_LAYERS, layers)}
    default = kind()
    settable = (field for field in wanted if not isinstance(getattr(kind, field, None), property))
    fields = {
        kind.attribute_map.get(field, field): wanted[field]
        for field in settable
        if hasattr(default, field)
    }
    if hasattr(default, "depths"):
        fields |= {"hidden_sizes": [8, 16], "depths": [layers, 1], "num_stages": 2}
        fields |= {"num_encoder_blocks": 2}
    if default.is_encoder_decoder:
        fields["decoder_start_token_id"] = 0
    return kind(**fields, num_labels=5, **options)


def build(name, dtype, *, training, layers=2, device="cpu", **options):
    """The model and its keyword arguments. `options` go to its config."""
    torch.manual_seed(0)
    builder = getattr(transformers, f"AutoModelFor{TASKS[name]}")
    model = builder.from_config(_config(name, layers, options)).to(device, dtype).train(training)
    if TASKS[name] == "ImageClassification":
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32).to(dtype)}
        labels = torch.tensor([1, 3])
    else:
        labels = torch.randint(VOCABULARY, (2, TOKENS))
        mask = torch.ones_like(labels)
        mask[1, -3:] = 0
        inputs = {"input_ids": labels.clone(), "attention_mask": mask}
    if training:
        inputs["labels"] = labels
    elif TASKS[name] == "Seq2SeqLM":
        inputs["decoder_input_ids"] = labels
    return model, {key: value.to(device) for key, value in inputs.items()}


def step(model, inputs, *, training):
    """One forward pass, and in training a backward one. Returns the logits."""
    with torch.set_grad_enabled(training):
        result = model(**inputs)
    if training:
        result.loss.backward()
    return result.logits.detach()
