"""Watch ordinary workloads on a GPU, with and without a wrong hook.

    python -m tools.watch_on_gpu WORKLOAD [watched] [planted] [plain]

The runs happen in the order given, and each prints its time and its peak of device memory. Only the
first run of a process with an empty Inductor cache is a cold compile.
"""

import argparse
import sys
import time
from contextlib import nullcontext
from functools import partial

import torch
import transformers as tf
from torch._inductor import config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import vkpass

aten = torch.ops.aten


def language_model(kind, settings, train, device="cuda"):
    with torch.device(device):
        model, ids = kind(settings).train(train), torch.randint(0, 1000, (4, 127))

    def run():
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(train):
            loss = torch.compile(model)(input_ids=ids, labels=ids).loss
        if train:
            loss.backward()

    return run


def resnet_with_adam(device="cuda", widths=(64, 128, 256, 512)):
    settings = tf.ResNetConfig(layer_type="basic", depths=[2] * len(widths), hidden_sizes=[*widths])
    model = tf.ResNetForImageClassification(settings).to(device, memory_format=torch.channels_last)
    images = torch.randn(8, 3, 64, 64, device=device)
    optimizer = torch.optim.AdamW(model.train().parameters())

    def run():
        torch.compile(model)(images).logits.square().mean().backward()
        torch.compile(optimizer.step)()

    return run


def flex(device="cuda"):
    options = {"device": device, "dtype": torch.bfloat16, "requires_grad": True}
    qkv = [torch.randn(1, 4, 256, 64, **options) for _ in range(3)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, device)

    def attend(q, k, v):
        heads = flex_attention(q * 1.0, k.clone(), v, block_mask=mask)
        return heads.transpose(1, 2).reshape(1, 256, -1)

    return lambda: torch.compile(attend)(*qkv).sum().backward()


def decoder(device="cuda", **sizes):
    """The default config is Llama's with 7B parameters. Returns the generated tokens."""
    with torch.device(device):
        model = tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**sizes), dtype=torch.bfloat16)
        prompt = torch.randint(3, 1000, (1, 16))
    compiled = tf.CompileConfig(mode="reduce-overhead")
    compiled._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": compiled, "do_sample": False}
    return lambda: model.eval().generate(prompt, max_new_tokens=8, **options).tolist()


BERT = tf.BertForMaskedLM, tf.BertConfig(num_hidden_layers=4, attn_implementation="eager")
GPT2 = tf.GPT2LMHeadModel, tf.GPT2Config(n_layer=4, use_cache=False, attn_implementation="eager")
WIDTHS = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
LLAMA = tf.LlamaForCausalLM, tf.LlamaConfig(num_hidden_layers=4, use_cache=False, **WIDTHS)
WORKLOADS = {
    "bert": partial(language_model, *BERT, train=False),
    "bert-train": partial(language_model, *BERT, train=True),
    "gpt2-train": partial(language_model, *GPT2, train=True),
    "llama-train": partial(language_model, *LLAMA, train=True),
    "resnet-adam": resnet_with_adam,
    "flex": flex,
    "decoder-7b": decoder,
}


def drop_a_sign(graph):
    """The wrong hook: take the absolute value of one product in the middle of the graph."""
    calls = [node for node in graph.nodes if node.op == "call_function" and node.users]
    values = ((node, node.meta.get("val")) for node in calls)
    floats = [node for node, v in values if torch.is_tensor(v) and v.is_floating_point()]
    products = (aten.mm, aten.addmm, aten.bmm, aten.convolution)
    chosen = [n for n in floats if getattr(n.target, "overloadpacket", None) in products]
    for node in chosen[len(chosen) // 2 :][:1] or floats[:1]:
        with graph.inserting_after(node):
            wrong = graph.call_function(aten.abs.default, (node,))
        wrong.meta["val"] = node.meta["val"].clone()
        node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)


def once(run, how):
    """Returns what the workload returned, and the report."""
    torch.compiler.reset()
    planted = how == "planted"
    with (
        config.patch(post_grad_custom_post_pass=drop_a_sign) if planted else nullcontext(),
        nullcontext() if how == "plain" else vkpass.watch("drop_a_sign" if planted else None) as w,
    ):
        result = run()
    return result, w and w.report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("runs", nargs="+", choices=["watched", "planted", "plain"])
    options = parser.parse_args()
    torch.manual_seed(0)
    run, results, as_expected = WORKLOADS[options.workload](), {}, True
    for how in options.runs:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        results[how], report = once(run, how)
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**30
        print(report or "", results[how] or "", sep="\n")
        print(f"{how}: {seconds:.0f} s, {peak:.2f} GiB", flush=True)
        if report:
            as_expected &= report.verdict == "refuted" if how == "planted" else report.ok
    if results.get("watched") and results.get("plain"):
        print("the same tokens as unwatched:", same := results["watched"] == results["plain"])
        as_expected &= same
    return not as_expected


if __name__ == "__main__":
    sys.exit(main())
