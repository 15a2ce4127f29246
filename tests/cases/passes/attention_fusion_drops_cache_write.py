"""The pass folds an output scale into the attention op. The new call omits the empty token
that orders attention after the key/value cache write, so dead-code elimination deletes the
write and attention reads whatever the cache held before. The cache lives outside the graph
and every builder resets it, so an earlier correct run on the same inputs hides the fault."""

import torch

SOURCE = "https://github.com/vllm-project/vllm/pull/33945"
KIND = "order"
CONFIG = {}
DYNAMIC = False

aten = torch.ops.aten
_cache = {}


@torch.library.custom_op("cache_token::write_cache", mutates_args=())
def write_cache(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    _cache.update(k=k.clone(), v=v.clone())
    return k.new_empty(0)


@torch.library.custom_op("cache_token::attend", mutates_args=())
def attend(q: torch.Tensor, scale: torch.Tensor | None, after: torch.Tensor | None) -> torch.Tensor:
    out = (q @ _cache["k"].t()).softmax(-1) @ _cache["v"]
    return out if scale is None else out / scale


write_cache.register_fake(lambda k, v: k.new_empty(0))
attend.register_fake(lambda q, scale, after: q.new_empty(q.shape))
ATTEND = torch.ops.cache_token.attend.default


def build():
    def model(q, k, v, scale):
        return attend(q, None, write_cache(k, v)) / scale

    torch.manual_seed(0)
    _cache.update(k=torch.zeros(8, 16), v=torch.zeros(8, 16))
    return model, (torch.randn(8, 16), torch.randn(8, 16), torch.randn(8, 16), torch.ones(1))


def build_benign():
    def model(q, scale):
        return attend(q, None, None) / scale

    torch.manual_seed(0)
    _cache.update(k=torch.randn(8, 16), v=torch.randn(8, 16))
    return model, (torch.randn(8, 16), torch.ones(1))


def _fuse(graph, keep_token):
    for div in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        attention, scale = div.args
        if attention.target is not ATTEND or attention.args[1] is not None:
            continue
        q, _, token = attention.args
        with graph.inserting_before(div):
            fused = graph.call_function(ATTEND, (q, scale, token if keep_token else None))
        fused.meta["val"] = div.meta["val"]
        div.replace_all_uses_with(fused)
    graph.eliminate_dead_code()


def faulty(graph):
    _fuse(graph, keep_token=False)


def sound(graph):
    _fuse(graph, keep_token=True)


def witness():
    return build()
