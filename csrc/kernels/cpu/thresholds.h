// The sizes at which the CPU engine changes its method. Tests read them, and run both sides of
// each.
#pragma once

#include <cstdint>
#include <utility>

namespace postops::cpu {

// Threads.

// Another thread pays for waking it from this many bytes of a cheap chain.
constexpr int64_t kBytesPerThread = 128 << 10;
// How much more a step with a high cost takes.
constexpr int64_t kCostOfFunctions = 4;
// Ranges begin at a multiple of this, so that no two threads share a byte of a mask.
constexpr int64_t kRangeAlignment = 1024;

// Blocks and tiles.

// As many vectors as the calling conventions of x86-64 and Arm pass in registers.
constexpr int kTileVectors = 8;
// In floating elements, of any instruction set.
constexpr int64_t kLongestTile = kTileVectors * 16;
// Of each of the buffers that a thread keeps in the L1 cache.
constexpr int64_t kBufferBytes = 8192;
// Keeps a stream's arithmetic in 32 bits.
constexpr int64_t kLongestBlockBytes = 8 * kBufferBytes;

// Layouts.

// From this length on, floating runs that repeat one value are spread out in registers.
constexpr int64_t kShortestRun = 16;
// From this length on, a run of elements is used where it lies.
constexpr int64_t kShortestDirectRunBytes = kBufferBytes / 4;
// A repeating pattern of shorter runs is written out once for all threads, if it fits the L2 cache.
constexpr int64_t kShortestWalkedRun = 256;
constexpr int64_t kMaxTableBytes = 256 << 10;
constexpr int64_t kMinRepeats = 8;
// Of a transposed tensor's rows, short ones fill a part of the L1 cache. Long ones may take the L2.
constexpr int kWidestSquare = 16;
constexpr int64_t kUsualPanelBytes = 16 << 10;
constexpr int64_t kMaxPanelBytes = 1 << 20;

// The caches.

// A larger tensor is prefetched. That costs a few percent if it is in the cache after all, and can
// halve the time if it is not, as with a residual or what was saved for backward.
constexpr int64_t kCachedBytes = 256 << 10;
// Of all a pass's tensors together. Past this, a result is gone from the cache before it is read.
constexpr int64_t kUncachedBytes = 32 << 20;

// Sums. They are taken chunk by chunk, and the size of a chunk must depend on the shapes alone.

constexpr int64_t kMinChunk = 32 << 10;
constexpr int64_t kMaxChunksOfMinSize = 256;
constexpr int64_t kMinTermsPerAccumulator = 32;
// A kernel keeps some sums in the computed type while it runs. Short ranges keep those accurate.
constexpr int64_t kMaxSummedRange = 64 << 10;
// From this many terms on, rows that have the same sums are added to each other first.
constexpr int64_t kShortestFold = 256;

// Normalisations.

constexpr int64_t kNormElementsPerThread = 16 << 10;
// They hand the chain this many elements at a time.
constexpr int64_t kNormBlock = 4096;
// Shorter planes are treated as columns, and narrower lines of columns are laid side by side.
constexpr int64_t kShortestPlane = 16;
constexpr int64_t kNarrowestColumns = 256;
// One thread adds up the chunks' sums, so a chunk has at least this many lines of columns.
constexpr int64_t kLinesPerSlot = 128;
// After this many lines, the columns' sums move to float64.
constexpr int64_t kMaxLinesInComputedType = 160;
// Narrower rows do not earn back what each row costs, which is of no account for a few.
constexpr int64_t kNarrowestRow = 64;
constexpr int64_t kFewRows = 512;
// Working memory up to this size is of no account, however small the input.
constexpr int64_t kSmallNormScratchBytes = 128 << 10;

// Products.

// Multiplications that pay for waking another thread, and what writing an element costs in them.
constexpr int64_t kMultiplicationsPerThread = 192 << 10;
constexpr int64_t kMultiplicationsPerElement = 8;
// Below these, a linear layer does not earn back the packing of its weight, or its call.
constexpr int64_t kFewestLinearRows = 16;
constexpr int64_t kFewestLinearMultiplications = 128 << 10;
// Up to this many inputs or outputs, a product waits for memory more than for arithmetic.
constexpr int64_t kWidestMemoryBoundProduct = 64;
constexpr int kSliverRows = 6;
// A packed block of the right matrix fills under half of a 512 KiB L2 cache.
constexpr int64_t kBlockDepth = 384;
constexpr int64_t kPackedFloats = 48 << 10;
// A longer sum is taken in parts, so that its rounding errors do not pile up.
constexpr int64_t kLongestPlainSum = 32 * kBlockDepth;
constexpr int64_t kTallestBand = 1536;
// So much of a result is written before the chain runs over it.
constexpr int64_t kHotFloats = 8 << 10;
constexpr int64_t kMostPartialProducts = 64;
// Partial totals up to this size are of no account, however small the result.
constexpr int64_t kSmallPartialFloats = 64 << 10;
// With less, a strided convolution's weight gradient does not earn back the copying of its windows.
constexpr int64_t kFewestStridedChannels = 64, kFewestStridedPixels = 32;
// The pixels in a depthwise convolution's rectangle, and the addresses that are listed for them.
constexpr int64_t kFewestStencilPixels = 64;
constexpr int64_t kMostStencilPixels = 1024;
constexpr int64_t kStencilAddresses = 8 << 10;
// The pixels that a rectangle reads, which a stride multiplies, and a dilation spreads out.
constexpr int64_t kMostStridedPixels = 4 * kMostStencilPixels;
constexpr int64_t kMostDilatedPixels = 16 * kMostStencilPixels;
// A larger kernel pays for some shapes only.
constexpr int64_t kMostTapsOfSmallKernel = 64;

// Dense 3x3 convolutions, in tiles of 4 x 4 outputs.

// With less, PyTorch's direct convolution is as fast.
constexpr int64_t kFewestWinogradChannels = 16, kFewestTiles = 4, kFewestTrainedTiles = 12;
// The kernels take this many channels, and this many tiles of a row, at a time.
constexpr int64_t kWinogradChannels = 64;
constexpr int64_t kLongestTileRun = 16;
// Of each thread. With the most inputs, a block still has room for the longest run.
constexpr int64_t kScratchFloats = 2 << 20;
constexpr int64_t kMostWinogradInputs = 2560;
// Up to this many pairs of groups of channels, a thread transforms its filters only once.
constexpr int64_t kMostKeptFilterGroups = 4;
constexpr int64_t kTilesInABlock = 96;
// A thread sums the weight's gradient for this many inputs and as many outputs.
constexpr int64_t kGradientChannels = 128;
// A small weight is summed in parts, so that every thread has one. Each part costs as much as about
// ten tiles, so there are many only if they are long.
constexpr int64_t kUsualGradientParts = 16, kFewestTilesInAPart = 96, kTilesInALongPart = 512;

// Attention.

constexpr int64_t kQueriesInABlock = 64, kKeysInABlock = 96;
constexpr int64_t kWidestHead = 512;
// Fewer would leave most lanes empty.
constexpr int64_t kFewestQueries = 16;
// A thread holds at most this many floats of the keys' and values' gradients.
constexpr int64_t kMostKeySums = 1 << 20;

// The loss.

// What our operators cost for each row, and for each call, in the logits that earn it back.
constexpr int64_t kLogitsToPayForARow = 16;
constexpr int64_t kLogitsToPayForACall = 256 << 10;
// A shorter row does not earn back the sums across its lanes. It must fill the widest vector.
constexpr int64_t kShortestLineOfClasses = 16;
// Other rows are taken this many at a time.
constexpr int64_t kSoftmaxColumns = 128;
// After this many terms, a lane's sum moves to float64.
constexpr int64_t kTermsInALane = 64;
// A block stays in the cache from its product, through its chain, to its softmax.
constexpr int64_t kLogitsInABlock = 512 << 10;
// Fewer rows would not earn back reading the weight and adding to its gradient.
constexpr int64_t kLossChunkRows = 320;

constexpr std::pair<const char*, int64_t> kThresholds[] = {
    {"bytes_per_thread", kBytesPerThread},
    {"range_alignment", kRangeAlignment},
    {"tile_vectors", kTileVectors},
    {"buffer_bytes", kBufferBytes},
    {"longest_block_bytes", kLongestBlockBytes},
    {"shortest_run", kShortestRun},
    {"shortest_direct_run_bytes", kShortestDirectRunBytes},
    {"shortest_walked_run", kShortestWalkedRun},
    {"max_table_bytes", kMaxTableBytes},
    {"min_repeats", kMinRepeats},
    {"widest_square", kWidestSquare},
    {"usual_panel_bytes", kUsualPanelBytes},
    {"max_panel_bytes", kMaxPanelBytes},
    {"cached_bytes", kCachedBytes},
    {"uncached_bytes", kUncachedBytes},
    {"min_chunk", kMinChunk},
    {"min_terms_per_accumulator", kMinTermsPerAccumulator},
    {"max_summed_range", kMaxSummedRange},
    {"shortest_fold", kShortestFold},
    {"block_depth", kBlockDepth},
    {"longest_plain_sum", kLongestPlainSum},
    {"tallest_band", kTallestBand},
    {"most_stencil_pixels", kMostStencilPixels},
    {"norm_block", kNormBlock},
    {"shortest_plane", kShortestPlane},
    {"narrowest_columns", kNarrowestColumns},
    {"max_lines_in_computed_type", kMaxLinesInComputedType},
    {"shortest_line_of_classes", kShortestLineOfClasses},
    {"softmax_columns", kSoftmaxColumns},
    {"logits_in_a_block", kLogitsInABlock},
    {"loss_chunk_rows", kLossChunkRows},
};

}  // namespace postops::cpu
