"""Which parts of a model `tp.compile` takes for its blocks."""

import pytest
from support import stacks
from support.stacks import Block
from torch import nn

from torch_postops._compiler.regions.structure import read_structure


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def repeat(make, count=4):
    return nn.Sequential(*(make() for _ in range(count)))


def parts(model):
    structure, names = read_structure(model), {m: name for name, m in model.named_modules()}
    lists = {key: value for key, value in vars(structure).items() if isinstance(value, list)}
    return {key: " ".join(names[m] or "." for m in found) for key, found in lists.items() if found}


def test_outer_modules_are_traced_only_down_to_the_loss():
    assert parts(stacks.Wrapper(2)) == {
        "blocks": "model.trunk.layers.0 model.trunk.layers.1",
        "outer_in_eager": "model.trunk",
        "outer_with_loss": "model .",
    }


def test_stages_of_several_widths_and_the_parts_between():
    stages = [repeat(lambda width=width: Block(width=width), 3) for width in (8, 16)]
    model = nn.Sequential(stages[0], Block(width=4), stages[1], nn.Linear(2, 2), nn.GELU())
    assert parts(model) == {
        "blocks": "0.0 0.1 0.2 2.0 2.1 2.2",
        "others": "1",
        "outer_in_eager": "0 2 .",
    }


def test_a_first_block_with_a_weight_more_is_a_block_too():
    model = repeat(Block)
    model[0].bias = nn.Embedding(2, 2)
    assert parts(model)["blocks"] == "0 1 2 3"


def test_numbered_attributes_are_blocks_if_there_are_many():
    assert "blocks" in parts(Holder(**{f"block{i}": Block() for i in range(4)}))
    assert "blocks" not in parts(Holder(w1=Block(), w2=Block(), w3=Block()))
    assert "blocks" not in parts(Holder(**{name: Block() for name in "qkvo"}))


def test_the_outermost_repeated_part_is_the_block():
    assert parts(repeat(lambda: Holder(experts=repeat(Block)), 2))["blocks"] == "0 1"


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(4, 4),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.GELU(), nn.Dropout()),
        lambda: Holder(conv=nn.Conv2d(4, 4, 1), norm=nn.GroupNorm(2, 4), act=nn.SiLU()),
        lambda: Holder(first=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4), last=nn.Conv2d(4, 4, 1)),
    ],
)
def test_blocks_whose_results_can_be_recomputed_stay_in_one_graph(make):
    assert parts(repeat(make)) == {"others": "."}


def test_a_few_blocks_in_a_large_model_stay_in_its_graph():
    model = Holder(blocks=repeat(Block, 2), rest=repeat(lambda: nn.Linear(2, 2), 20))
    assert parts(model) == {"others": "."}


def test_blocks_that_each_have_a_rate_of_their_own_stay_in_one_graph():
    model = repeat(Block)
    for depth, block in enumerate(model):
        block.drop_rate = depth / 10
    assert parts(model) == {"others": "."}


def test_an_index_differs_in_every_block_of_a_kind():
    model = nn.Sequential(*(Block(i, width) for i, width in enumerate([8, 8, 8, 16, 16])))
    assert read_structure(model).index_names() == {"index"}
