"""Shapes on both sides of each length at which the CPU engine changes its method.

The data are small whole numbers, so nothing rounds and one misplaced element or lost term shows.
"""

from types import SimpleNamespace

import pytest
import torch
from support import FLOATS, INTEGERS, each_dtype, thread_count

import torch_postops as tp
from torch_postops import _C, steps

pytestmark = pytest.mark.kernel

ENGINE = SimpleNamespace(**_C.cpu_thresholds())
# In float32 elements. float64 has half as many, and a byte four times as many.
TILES = [ENGINE.tile_vectors * vector_bytes // 4 for vector_bytes in (16, 32, 64)]
BUFFER = ENGINE.buffer_bytes // 4
BLOCK = ENGINE.longest_block_bytes // 4
SHARE = ENGINE.bytes_per_thread // 4
SQUARE = ENGINE.widest_square
CHUNK = ENGINE.min_chunk
PAST_A_RANGE = ENGINE.max_summed_range + 4465  # which also outlasts a chunk of sums
PREFETCHED_BYTES = ENGINE.cached_bytes
STREAMED_BYTES = ENGINE.uncached_bytes // 2  # for each of two tensors


def around(*edges):
    return sorted({edge + difference for edge in edges for difference in (-1, 0, 1)})


def in_both_widths(*counts):
    return [count // divisor for count in counts for divisor in (1, 2)]


EDGES = around(
    ENGINE.shortest_run, ENGINE.shortest_walked_run, *in_both_widths(*TILES, BUFFER, BLOCK)
)
PLANES = sorted({2, 3, 49, 1000, CHUNK, PAST_A_RANGE, *EDGES})


def numbers(shape, dtype):
    """From -3 to 3, and never the same twice in a row."""
    walk = torch.randint(1, 7, shape).flatten().cumsum(0)
    return (walk % 7 - 3).view(shape).to(dtype)


def fused(x, bias, scale):
    return tp.fused_postops(x, [steps.add(bias), steps.leaky_relu(0.5), steps.mul(scale)])


def eager(x, bias, scale):
    return torch.nn.functional.leaky_relu(x + bias, 0.5) * scale


def transposed(shape, dtype, gap=0):
    """Its last two dimensions are swapped in memory, with `gap` unused elements after a column."""
    *batch, rows, columns = shape
    return numbers((*batch, columns, rows + gap), dtype)[..., gap:].mT


def check_training(shape, operand_shape, dtype, operand_dtype=None, threads=(1,)):
    operands = [numbers(operand_shape, operand_dtype or dtype) for _ in range(2)]
    check_gradients([numbers(shape, dtype), *operands], numbers(shape, dtype), threads)


def check_gradients(tensors, grad, threads):
    shapes = [tuple(t.shape) for t in tensors]
    wide = [t.double().requires_grad_() for t in tensors]
    y = eager(*wide)
    expected = [y, *torch.autograd.grad(y, wide, grad.double())]
    for count in threads:
        # Backward works from masks alone until the scale learns.
        for learning in (2, 3):
            given = [t.detach().requires_grad_(i < learning) for i, t in enumerate(tensors)]
            with thread_count(count):
                y = fused(*given)
                found = [y, *torch.autograd.grad(y, given[:learning], grad)]
            for i, actual in enumerate(found):
                context = f"result {i} of {shapes} on {count} threads"
                assert torch.equal(actual, expected[i].to(actual.dtype)), context


def check_integers(shape, operand_shape, dtype):
    x, bias = numbers(shape, dtype), numbers(operand_shape, dtype)
    y = tp.fused_postops(x, [steps.add(bias), steps.relu()])
    assert torch.equal(y, (x + bias).relu()), f"{shape} with {operand_shape}"


@each_dtype(FLOATS)
@pytest.mark.parametrize("plane", PLANES)
def test_channel_operands(plane, dtype):
    # Few channels repeat within a block. Many outlast one, and fill the table of runs.
    for channels in {3, max(3, (BLOCK + 616) // plane)}:
        check_training((2, channels, plane), (channels, 1), dtype, threads=(3,))


@each_dtype(INTEGERS)
def test_integer_channel_operands(dtype):
    for plane in PLANES:
        check_integers((9 if plane < BUFFER else 2, 3, plane), (3, 1), dtype)


@pytest.mark.slow
@each_dtype(FLOATS)
def test_every_period_up_to_the_longest_table(dtype):
    # The 16-bit types share float32's tables, so a sample serves for their conversions.
    last = 1 + (BUFFER // 2 if dtype == torch.float64 else BUFFER)
    for period in range(last, 0, -16 if dtype.itemsize == 2 else -1):
        check_training((2 + 2 * BUFFER // period, period), (period,), dtype)


@each_dtype(FLOATS + INTEGERS)
@pytest.mark.parametrize("period", [1, 2, 3, 24, *around(BUFFER // 2, BUFFER, BUFFER * 4)])
def test_periods_across_blocks_and_threads(period, dtype):
    shape = (2 + PAST_A_RANGE // period, period)
    if dtype.is_floating_point:
        check_training(shape, (period,), dtype, torch.float32, threads=(1, 3))
    else:
        check_integers(shape, (period,), dtype)


REPEATS, TABLE_ROWS = ENGINE.min_repeats + 1, ENGINE.max_table_bytes // 4 // 9


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    ("shape", "operand_shape"),
    [
        (
            (REPEATS, TABLE_ROWS // 10, 9),
            (TABLE_ROWS // 10, 1),
        ),  # tabulated for all threads
        ((REPEATS, TABLE_ROWS + 1, 9), (TABLE_ROWS + 1, 1)),  # just too long for that
        ((5, 40, 7, 33), (5, 1, 7, 1)),
        ((5, 6, 7, 130), (5, 1, 7, 1)),
        ((70, 9, 130), (70, 1, 130)),
        ((3, 9, BUFFER + 452), (3, 1, BUFFER + 452)),
        ((2 * CHUNK // 17 + 9, 17), (2 * CHUNK // 17 + 9, 1)),  # sums of few terms
        ((3, CHUNK * 3 // 4), (CHUNK * 3 // 4,)),
    ],
    ids=str,
)
def test_longer_patterns(shape, operand_shape, dtype):
    check_training(shape, operand_shape, dtype, threads=(2,))


IMAGES, FOLD = 3 * CHUNK // (24 * 49) + 7, ENGINE.shortest_fold


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    ("shape", "bias_shape", "scale_shape"),
    [
        ((IMAGES, 24, 49), (IMAGES, 24, 1), (IMAGES, 1, 49)),  # images that chunks cut in two
        ((IMAGES, 49, 24), (IMAGES, 1, 24), (24,)),  # beside a sum that every chunk adds to
        ((3, CHUNK // 37 + 15, 37), (3, 1, 37), (3, 1, 1)),  # images longer than a chunk
        (
            (8, CHUNK // 256, 128),
            (8, 1, 128),
            (8, CHUNK // 256, 1),
        ),  # chunks end with images
        ((PAST_A_RANGE, 2), (PAST_A_RANGE, 1), (1,)),  # results enough for several threads
        ((2, 300, (FOLD - 1) // 17, 17), (2, 300, 1, 17), (300, 1, 17)),  # just too short to fold
        ((2, 300, FOLD // 16, 16), (2, 300, 1, 16), (300, 1, 16)),
        ((5, 7, 2, 1500), (5, 7, 1, 1500), (5, 1, 2, 1500)),  # rows that blocks cut
    ],
    ids=str,
)
def test_sums_for_each_image(shape, bias_shape, scale_shape, dtype):
    tensors = [numbers(each, dtype) for each in (shape, bias_shape, scale_shape)]
    check_gradients(tensors, numbers(shape, dtype), threads=(1, 3))


# Around each instruction set's square, a panel of short rows, and the longest rows that fit one.
TRANSPOSED = [
    *(
        (3, rows, columns)
        for rows in (3, SQUARE // 4, SQUARE // 2, *around(SQUARE), 49)
        for columns in (2, SQUARE // 4, SQUARE // 2 + 1, SQUARE, SQUARE + 1, 50)
    ),
    (2, ENGINE.usual_panel_bytes // 4 // SQUARE + 1, SQUARE),
    (1000, 33),
    (130, 700),
    *((SQUARE + 1, ENGINE.max_panel_bytes // 4 // SQUARE + more) for more in (0, 1)),
]


@each_dtype(FLOATS)
@pytest.mark.parametrize("gap", [0, 3])
def test_transposed_operands_and_gradients(gap, dtype):
    for shape in TRANSPOSED:
        # The scale is the same for each of a batch.
        bias, scale, grad = (transposed(each, dtype, gap) for each in (shape, shape[-2:], shape))
        check_gradients([numbers(shape, dtype), bias, scale], grad, threads=(3,))


@each_dtype(FLOATS + INTEGERS)
def test_a_transposed_input(dtype):
    for shape in TRANSPOSED:
        x, out = transposed(shape, dtype), torch.empty(shape, dtype=dtype)
        assert torch.equal(tp.relu(x, out=out), x.relu()), shape


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    "row", [3, *around(ENGINE.shortest_direct_run_bytes // 4), 700, BUFFER + 52]
)
def test_prefetched_slices_of_rows(row, dtype):
    rows = PREFETCHED_BYTES // dtype.itemsize // row + 1
    *tensors, grad = numbers((rows, 4 * row), dtype).chunk(4, -1)
    check_gradients(tensors, grad, threads=(3,))


def test_chunks_of_more_than_one_summed_range():
    period = ENGINE.max_summed_range // ENGINE.min_terms_per_accumulator + 1
    check_training(
        (2 * ENGINE.min_terms_per_accumulator + 6, period), (period,), torch.float32, threads=(2,)
    )


@each_dtype(FLOATS)
def test_every_remainder(dtype):
    for length in range(1, 2 * max(TILES) + 4):
        check_training((length,), (length,) if length % 2 else (), dtype)


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    "length",
    [
        SHARE,
        SHARE + ENGINE.range_alignment + 1,
        *(SHARE * n // 2 + 1 for n in (1, 2, 3, 4)),
        4 * SHARE - 1,
    ],
)
def test_thread_boundaries(length, dtype):
    for operand_shape in [(length,), ()]:
        check_training((length,), operand_shape, dtype, threads=(2, 3, 7))


# A prime, so that rows begin at every alignment.
COLUMNS = 4099


@pytest.mark.slow
@each_dtype(FLOATS + INTEGERS)
@pytest.mark.parametrize(
    ("offset", "gap"), [(0, 0), (1, 0), (0, 2)], ids=["aligned", "not", "rows"]
)
def test_streamed_results(offset, gap, dtype):
    rows = STREAMED_BYTES // dtype.itemsize // COLUMNS + 1
    row, bias = numbers((COLUMNS,), dtype), numbers((COLUMNS,), dtype)
    found = torch.full([offset + (rows + 1) * (COLUMNS + gap)], 77, dtype=dtype)
    expected = found.clone()
    layout = (rows, COLUMNS), (COLUMNS + gap, 1), offset
    expected.as_strided(*layout).copy_((row + bias).relu())
    out = found.as_strided(*layout)
    tp.fused_postops(row.repeat(rows, 1), [steps.add(bias), steps.relu()], out=out)
    assert torch.equal(found, expected)


@pytest.mark.slow
@each_dtype(FLOATS)
def test_streamed_checkpoints_and_gradients(dtype):
    rows = STREAMED_BYTES // dtype.itemsize // COLUMNS + 1
    *tensors, grad = (numbers((COLUMNS,), dtype).requires_grad_() for _ in range(4))
    y = eager(*tensors)
    expected = [y, *torch.autograd.grad(y, tensors, grad)]
    tensors = [t.detach().repeat(rows, 1).requires_grad_() for t in tensors]
    y = fused(*tensors)
    found = [y, *torch.autograd.grad(y, tensors, grad.detach().repeat(rows, 1))]
    for actual, row in zip(found, expected, strict=True):
        assert torch.equal(actual, row.expand_as(actual))


@each_dtype(FLOATS)
@pytest.mark.parametrize("stored", [(1, 1), (1, 40), (30, 1), (30, 40)], ids=str)
def test_a_lone_step_on_an_input_that_repeats(stored, dtype):
    x = numbers(stored, dtype).expand(30, 40)
    buffer = torch.full((IMAGES, 40), 9, dtype=dtype)
    tp.relu(x, out=buffer[:30])
    assert torch.equal(buffer[:30], torch.relu(x))
    assert buffer[30:].eq(9).all()


def test_the_pass_with_the_most_actions():
    """Every step reads a value that is recomputed, and four fetch an operand that learns."""
    x, *scales = (torch.rand(shape, dtype=torch.float64) for shape in [(40, 300), *[(40, 1)] * 4])
    leaves = [tensor.requires_grad_() for tensor in (x, *scales)]
    chain, expected = [], x
    for scale in scales:
        chain += [steps.mul(scale), steps.square(), steps.sigmoid()]
        expected = (expected * scale).square().sigmoid()
    assert len(chain) == _C.MAX_PASS_STEPS
    found = tp.fused_postops(x, chain)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (found, expected)))
