"""Each rule against the real op: the front end runs on float64 values in place of residues."""

from itertools import chain

import pytest
import torch

from tests.reals.proving import function, graph_of, inputs
from vkpass.ops.declarations import Declarations
from vkpass.reals import rules
from vkpass.reals.algebra import Algebra, Style
from vkpass.reals.field import Field, Residues
from vkpass.reals.machine import Allowance, Machine
from vkpass.reals.numbers import Sign
from vkpass.reals.pairs import Inputs, Run

MEANINGS = {
    "step": lambda x: x > 0,
    "half log": lambda x: x.log() / 2,
    "infinite": lambda finite, signs: torch.where(signs == 0, finite, signs * torch.inf),
    "where": lambda mask, a, b: torch.where(mask.bool(), a, b),
}


class Floats(Field):
    """Gives each hashed function the meaning of its name."""

    def __init__(self, given):
        self.given = given

    def _of(self, function, *operands):
        return Residues(function(*(x.p for x in operands)).double(), None)

    move = _of

    def variable(self, name, count):
        return self.table(self.given[name].flatten())

    def number(self, value):
        return self.table(torch.tensor(float(value), dtype=torch.float64))

    def table(self, values):
        return self._of(values.clone)

    def call(self, name, *operands):
        if isinstance(name, tuple):
            _, source, target = name
            source = torch.float64 if source == "float" else source
            return self._of(lambda x: x.to(source).to(target), *operands)
        if name.startswith("where "):  # The rest tells apart branches with other conditions.
            name = "where"
        return self._of(MEANINGS.get(name) or getattr(torch, name), *operands)

    commuting_call = call

    def opaque(self, name, shape, x):
        _, extreme, _, rest = name
        return self._of(lambda t: getattr(t, f"arg{extreme[1:]}")(*rest), x)

    def add(self, a, b):
        return self._of(torch.add, a, b)

    def multiply(self, a, b):
        return self._of(torch.mul, a, b)

    def matmul(self, a, b):
        return self._of(torch.matmul, a, b)

    def invert(self, a):
        return self._of(torch.reciprocal, a)

    def exp(self, a):
        return self._of(torch.exp, a)

    def sum(self, a):
        return self._of(lambda x: x.sum(-1), a)

    def largest(self, a):
        return self._of(lambda x: x.amax(-1), a)


IMAGE = "stack([x, y, z, x * y]).view(2, 2, 4, 4)"
HEADS = "x[None, None, :3], y[None, None], z[None, None]"
ROWS = "tensor([2, 0, 2])"
CALLS = f"""
add(x, y[0], alpha=-2); x + i; x + m; x.clone().add_(3, alpha=0.5); add(x, y, out=z.clone())
sub(x, y, alpha=3); rsub(x, y, alpha=3); rsub(x, 2, alpha=3); x * 0.3; x / (y * y + 1); i / 7.0 + x
-x; reciprocal(exp(x)); addcmul(x, y, z, value=2); addcdiv(x, y, exp(z), value=-3)
lerp(x, y, 0.3); lerp(x, y, z); x**2; x**7; exp(x) ** -3; exp(x) ** 0.5; exp(x) ** -0.5
sqrt(x * x); rsqrt(x * x + 1); exp2(x); expm1(x); log(exp(x) + exp(y) * 2); log1p(x * x)
log(softmax(x, 0)); sigmoid(x); tanh(x); F.silu(x); F.gelu(x); F.gelu(x, approximate='tanh')
F.glu(x, 0); F.hardsigmoid(x * 3); F.hardswish(x * 3); abs(x * -2); relu(x * exp(y) * -3)
F.leaky_relu(x, 0.2); maximum(x, y[0]); minimum(x, y); clamp(x, -1, 0.5); clamp(x, y, z)
clamp(x, 1, -1); clamp_min(x, 1); clamp_max(x, y); F.hardtanh(x, -0.5, 2)
where(m, x, y[0]); masked_fill(x, m, 2); masked_fill(x, m, y[0, 0]); x.clone().fill_(y[0, 0])
x.clone().zero_(); sum(x); sum(x, [0], True); sum(x, []); sum(x[0, 0], 0); sum(i, 0, dtype=float64)
mean(x); mean({IMAGE}, (-1, 0)); amax(x); amax({IMAGE}, (2, 1), True); amin(x, -2)
var(x); var(x, 0, correction=0); var_mean({IMAGE}, (0, 2), correction=2, keepdim=True)
cumsum(x, 0); cumsum({IMAGE}, -3); logsumexp(x, 0); logsumexp({IMAGE}, (1, 3), True)
linalg.vector_norm(x); linalg.vector_norm(x, 1, 0, True); linalg.vector_norm(x, inf, -1)
aten.native_batch_norm({IMAGE}, x[0, :2], y[0, :2], z[0, :2], exp(z[1, :2]), False, 0.1, 0.2)[0]
aten._native_batch_norm_legit_no_training(x, None, y[0], z[0], exp(z[1]), 0.1, 0.2)[0]
softmax(x, 0); aten._safe_softmax(x, -1); log_softmax(x, 0)
softmax(where(m | eye(4, dtype=bool), x, -inf) + y, 1); exp(tril(where(m, x, -inf)))
exp(x + triu(full((4, 4), -inf), 1)); sigmoid(where(m, x, inf)); maximum(where(m, x, -inf), y)
amin(where(m, x, inf), 0); where(m, x, -inf) >= y; abs(where(m, x, -inf))
exp(where(m, x, -inf) * 2)
native_layer_norm(x, (4,), y[0], z[0], 0.1); native_layer_norm({IMAGE}, (4, 4), None, y, 0.1)
x @ y[:, :3]; bmm(stack([x, y]), stack([y, z])); mv(x, y[0]); dot(x[0], y[1])
addmm(z[0], x, y, beta=2, alpha=-3); addmm(z, x, y, beta=0); addmv(z[0], x, y[0], beta=3, alpha=2)
baddbmm(z, stack([x, y]), stack([y, z]), beta=0.5, alpha=2)
F.conv2d({IMAGE}, cat([y, z, x]).view(-1)[:36].view(3, 2, 3, 2), z[0, :3], (2, 1), (1, 2))
F.conv2d(exp({IMAGE}), y.view(2, 2, 2, 2), None, 2, 1)
aten._scaled_dot_product_flash_attention_for_cpu({HEADS})
aten._scaled_dot_product_flash_attention_for_cpu({HEADS}, 0.0, True, scale=0.3)
aten._scaled_dot_product_flash_attention_for_cpu({HEADS}, attn_mask=y[None, None, :3])
erf(x); sin(x); cos(x); floor(x); ceil(x); round(x); trunc(x); sign(x)
x > y; x >= 1; x < y[0]; x <= y; x == y; x != 0; max(x); min(x); max(x, 0); min(x, 1, True)
~m; m & m.T; m | m.T; logical_not(m); logical_and(m, m.T); logical_or(m, m[0])
cat([x, i[:2]]); stack([x, y], -1); flip(x, [0]); roll(x, 3); x.repeat(2, 1, 2); tril(exp(x), -1)
triu(x, 1); F.pad(exp(x), (1, -2, 0, 1)); x[:, {ROWS}]; index_select(x, 1, {ROWS})
gather(x, 0, {ROWS}[None]); F.embedding({ROWS}, x); view_copy(x, [2, 8]); permute_copy(x, [1, 0])
transpose_copy(x, 0, 1); t_copy(x); expand_copy(x, [2, 4, 4]); slice_copy(x, 1, 1, 9, 2)
select_copy(x, 1, -1); squeeze_copy(x[:1]); unsqueeze_copy(x, 1); alias_copy(x)
slice_scatter(x, y[:2], 0, 0, 4, 2); select_scatter(x, y[0], 1, 2); diagonal_scatter(x, y[0, 1:], 1)
x.T.contiguous(); x.long(); x.bool(); i.to(uint8); m.long(); x.to(float8_e4m3fn).double()
ops.prims.convert_element_type(i, float64); x.clone().copy_(i[0]); zeros(4, 4).double().add_(x)
(x.T[1:3, ::2].mul_(y[:2, :2]), x); (x.diagonal().copy_(y[0]), x.as_strided((3, 3), (1, 2), 5))
""".strip()
EXPRESSIONS = [each.strip() for line in CALLS.splitlines() for each in line.split(";")]


def by_rules(expression, given, style):
    algebra = Algebra(Floats(given), style)
    machine = Machine(algebra, Declarations(), Allowance(1 << 20))
    run = Run(graph_of(function(expression), len(given)), machine)
    run.execute(Inputs(given, donated=frozenset(range(len(given)))))
    return [result.value for result in run.results], algebra.other_styles


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_rules_give_what_the_op_gives(expression):
    for given in (inputs(1), inputs(2, ties=True)):
        wanted = function(expression)(*(t.clone() for t in given))
        wanted = wanted if isinstance(wanted, tuple) else [wanted]
        _, styles = by_rules(expression, given, Style.PLAIN)
        for style in (Style.PLAIN, *styles):
            for value, real in zip(by_rules(expression, given, style)[0], wanted, strict=True):
                torch.testing.assert_close(value.residues.p, real.double(), rtol=1e-6, atol=1e-6)
                assert value.sign < Sign.NOT_NEGATIVE or (real.double() >= 0).all()
                assert value.sign < Sign.POSITIVE or (real.double() > 0).all()


def test_each_rule_is_checked(monkeypatch):
    seen, call = set(), Machine._call

    def recording(self, op, *args):
        seen.add(op.overloadpacket.__name__.removesuffix("_"))
        return call(self, op, *args)

    monkeypatch.setattr(Machine, "_call", recording)
    for expression in EXPRESSIONS:
        by_rules(expression, inputs(), Style.PLAIN)
    tables = rules.ARITHMETIC, rules.COMPARISONS, rules.LOGIC, rules.MOVES, rules.CASTS
    assert set(chain(*tables)) - seen == set()
