"""The arithmetic on residues, against Python's integers."""

from fractions import Fraction

import pytest
import torch

from vkpass.reals.field import Field, Residues


@pytest.fixture(params=[0, 1])
def field(request):
    return Field(request.param)


def sample(field, name, count=101):
    values = field.variable(name, count).p
    values[:3] = torch.tensor([1, field.p - 1, field.p - 2])
    return Residues(values, None)


def test_products_sums_and_inverses_are_exact(field):
    a, b, p = sample(field, "a"), sample(field, "b"), field.p
    products = [x * y % p for x, y in zip(a.p.tolist(), b.p.tolist(), strict=True)]
    assert field.multiply(a, b).p.tolist() == products
    assert field.matmul(a, b).p.item() == sum(products) % p
    assert field.sum(a).p.item() == sum(a.p.tolist()) % p
    assert field.invert(a).p.tolist() == [pow(x, -1, p) for x in a.p.tolist()]


def test_the_longest_product_of_the_largest_residues_is_exact(field):
    a = Residues(torch.full((1 << 17,), field.p - 1), None)
    assert field.matmul(a, a).p.item() == 1 << 17


def test_a_table_holds_the_exact_value_of_each_float(field):
    values = [0.1, -3.0, 0.0, 5e-324, 1e300]
    residues = field.table(torch.tensor(values, dtype=torch.float64)).p.tolist()
    assert residues == [field.number(Fraction(value)).p.item() for value in values]


def test_the_largest_of_one_element_is_that_element(field):
    a = sample(field, "a", 1000)
    assert torch.equal(field.largest(Residues(a.p[:, None], None)).p, a.p)
