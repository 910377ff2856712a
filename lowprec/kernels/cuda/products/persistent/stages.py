"""The order of a thread block's tiles, and its shared memory."""

WORK = r"""
// A stage has so many bytes of each wide line, and the tensor cores take a step of them at a time.
constexpr int LINE_BYTES = 128, STEP_BYTES = 32, WIDE_BITS = X < 0 ? 8 : 16;
constexpr int DEPTH = 8 * LINE_BYTES / WIDE_BITS, STEP = 8 * STEP_BYTES / WIDE_BITS;
constexpr int SPANS = DEPTH / SPAN;
constexpr int WORKERS = 2 * TALL, HELPERS = 96, CLUSTER = SHARERS * SPLIT;
static_assert(TALL == 64 || TALL == 128, "one or two warpgroups take 64 tall lines each");
static_assert(THREADS == WORKERS + HELPERS + 32, "one more warp starts the tensor copies");
static_assert(SHARERS == 1 || SPLIT == 1, "a cluster shares wide lines, or splits the length");
static_assert((TURNED ? ROWS : TOKENS) == SHARERS * TALL && (TURNED ? TOKENS : ROWS) == WIDE,
              "a cluster covers a tile");

using Tall = Either<TURNED, Factor, second::Factor>::Type;
using Wide = Either<TURNED, second::Factor, Factor>::Type;
constexpr bool IS_TALL_BLOCKED = Tall::BLOCK_LENGTH > 0, IS_WIDE_BLOCKED = Wide::BLOCK_LENGTH > 0;
constexpr bool HAS_BLOCKS = IS_TALL_BLOCKED || IS_WIDE_BLOCKED, DECODES = Tall::CODE_BITS == 4;
static_assert(DECODES || Tall::CODE_BITS == 8, "a box has whole pieces of each line");
// Whether a side has a scale that waits until the end.
constexpr bool TALL_WAITS = !IS_TALL_BLOCKED || HAS_GLOBAL_SCALE;
constexpr bool WIDE_WAITS = X < 0 && !IS_WIDE_BLOCKED;
// Where the blocks of b run ACROSS_ROWS, so many neighbouring rows have the same scale.
constexpr int TALL_HEIGHT = (Tall::BLOCK_LENGTH | TALL) & -(Tall::BLOCK_LENGTH | TALL);
constexpr int TALL_SCALES = IS_TALL_BLOCKED * (ACROSS_ROWS ? TALL / TALL_HEIGHT * DEPTH : TALL);
static_assert(SPAN % STEP == 0 && Wide::BLOCK_LENGTH % SPAN == 0 &&
                  (FOLDS || ACROSS_ROWS || Tall::BLOCK_LENGTH % SPAN == 0),
              "a span lies within one block");
static_assert(!ACROSS_ROWS || (X >= 0 && DECODES && SPANS == 1),
              "across the rows, a warpgroup's 4-bit codes are transposed as 16-bit entries");
static_assert(!FOLDS || (DECODES && Tall::BLOCK_LENGTH == STEP && SPAN == DEPTH),
              "a stage's four powers of two are folded into 4-bit floats");

struct Arguments {
    Product product;
    TensorMap tall_map, wide_map;

    Tall tall() const { return {product.operands, TURNED ? product.b_extent : product.a_extent}; }
    Wide wide() const { return {product.operands, TURNED ? product.a_extent : product.b_extent}; }
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "Python packs other Arguments");

// Of an operand, counted through all its matrices, but for rows that blocks run across. The second
// of two sharers may have none.
struct Lines {
    int first, count;

    // Those past the count stand for the last, since their sums are dropped.
    int at(int place) const { return first + min(place, count - 1); }
};

// A thread block's part of a tile.
struct Work {
    Lines tall, wide;
    int start, end;  // Along the length. Both are 0 if there is nothing to sum, and -1 for no work.
    int matrix;  // Of b.
    i64 first_output;

    int first_stage() const { return start / DEPTH * DEPTH; }
    int nearest(int position) const { return max(min(position, end - 1), start); }
};

// The part of the length that offsets give a matrix. An end before an earlier one counts as that.
inline void find_group(const Product& product, int matrix, int& start, int& end) {
    for (int before = threadIdx.x % 32; before < matrix; before += 32)
        start = max(start, product.end_of(before));
    end = product.end_of(matrix);
    start = __reduce_max_sync(ALL_LANES, start);
}

inline i64 rows_above(const Product& product, const Tile& tile) {
    return ACROSS_ROWS ? 0 : tile.expert * product.rows;
}

inline Work work_on(const Product& product, const Tile& tile) {
    int rank = blockIdx.x % CLUSTER, start = 0, end = tile.has_weights ? product.length : 0;
    if (DIVIDES_LENGTH) find_group(product, tile.matrix, start, end);
    if (SPLIT > 1) {
        int first = start / DEPTH, stages = (end + DEPTH - 1) / DEPTH - first;
        start = max(start, (first + stages * rank / SPLIT) * DEPTH);
        end = min(end, (first + stages * (rank + 1) / SPLIT) * DEPTH);
    }
    if (start >= end) start = end = 0;
    int skip = SHARERS > 1 ? rank * TALL : 0, tokens = TURNED ? 0 : skip, rows = skip - tokens;
    Lines a = {int(tile.first_token + tokens), tile.tokens - tokens};
    Lines b = {int(rows_above(product, tile) + tile.first_row + rows), tile.rows - rows};
    i64 first_output = (tile.first_output + tokens) * product.rows + tile.first_row + rows;
    return {TURNED ? b : a, TURNED ? a : b, start, end, tile.expert, first_output};
}

// Tiles go down a band of turns and then across, so those that run at once share lines in the L2
// cache. Every lane of a warp must call it.
template <typename Visit> inline void each_work(const Product& product, Visit visit) {
    constexpr u32 BAND = 2048 / TOKENS;
    u32 turns = Tile::count_turns(product), row_tiles = product.row_tiles.value;
    #pragma unroll 1
    for (u32 tile = blockIdx.x / CLUSTER; tile < turns * row_tiles; tile += gridDim.x / CLUSTER) {
        u32 top = tile / row_tiles / BAND * BAND, height = min(turns - top, BAND);
        u32 within = tile - top * row_tiles;
        Tile own(product, top + within % height, within / height);
        visit(work_on(product, own), own);
    }
}
"""

SHARED = r"""
// COUNT lines of a stage, with their 16-byte pieces shuffled as a tensor copy leaves them.
template <int COUNT, int LENGTH, int CODE_BITS> struct alignas(1024) Box {
    static constexpr int PIECES = LENGTH * CODE_BITS / 128;
    u8 bytes[COUNT * PIECES * 16];

    u8* piece(u32 line, u32 number) {
        return bytes + 16 * (line * PIECES + (number ^ line * PIECES / 8 % PIECES));
    }
};

struct Stage {
    Box<ACROSS_ROWS ? DEPTH : TALL, ACROSS_ROWS ? TALL : DEPTH, Tall::CODE_BITS> tall;
    Box<WIDE, DEPTH, WIDE_BITS> wide;
};

// Beyond it, a product of scales or a sum in their units could leave float32's range.
constexpr float LARGEST_PLAIN_SCALE = 0x1p48f;
// A 4-bit code is decoded to 2^LEVEL_POWER times its value. e5m2 has room to fold this much in.
constexpr int LARGEST_SHIFT = 2 * LEVEL_POWER;

// Among a stage's scales, those of a lane's two lines are neighbours.
constexpr u32 place_of_tall(u32 line) { return line / 16 * 16 + line % 8 * 2 + line / 8 % 2; }

// Across the rows it has the scales of two in every eight positions, which are neighbours too.
constexpr u32 place_across(u32 place) {
    return place / DEPTH * DEPTH + place % 8 / 2 * (DEPTH / 4) + place % DEPTH / 8 * 2 + place % 2;
}

// A stage's scales, in float32, or across the rows as 16-bit steps. WIDE_HEIGHT neighbouring wide
// lines have the same one.
struct StageScales {
    alignas(16) float tall[SPANS][TALL_SCALES ? TALL_SCALES / (1 + ACROSS_ROWS) : 1];
    alignas(16) float wide[SPANS][IS_WIDE_BLOCKED ? WIDE / WIDE_HEIGHT : 1];
    alignas(8) u32 shifts[FOLDS ? TALL : 1];  // Bytes: how far each step is below the largest.
    alignas(4) bool is_extreme[4];  // As each feeding warp saw it.
};

// What the workers are told of a tile. The scales are those that wait until the end.
struct Summary {
    Work work;
    alignas(16) float tall_scales[TALL_WAITS ? TALL : 1];
    alignas(16) float wide_scales[WIDE_WAITS ? WIDE : 1];
    alignas(16) float biases[BIAS < 0 ? 1 : TURNED ? TALL : WIDE];
};

// A team stores its tall lines by CHUNK wide ones at a time. With 64 rows it fills cache lines.
constexpr int TEAM = ACROSS_ROWS || (TURNED && SPLIT == 1) ? 128 : 32;
constexpr int CHUNK = WIDE % 64 ? WIDE & -WIDE : 64;
constexpr bool GATHERS_OUTPUT = PRODUCT_ALIGNED && OUTPUT != FLOAT32;
using Outgoing = Words<4>[GATHERS_OUTPUT ? TEAM / 16 * CHUNK : 1];

template <int COUNT> struct SharedWith {
    union {
        Stage stages[COUNT];
        float4 sums[SPLIT > 1 ? WIDE / 8 : 1][WORKERS];
    };
    Outgoing outgoing[WORKERS / TEAM];
    StageScales scales[COUNT];
    Summary summaries[2];
    Gate filled[COUNT], emptied[COUNT], described[2], finished[2];
};

template <int COUNT> constexpr int stages_that_fit() {
    if constexpr (sizeof(SharedWith<COUNT>) <= SHARED_BYTES) return COUNT;
    else return stages_that_fit<COUNT - 1>();
}
constexpr int STAGES = stages_that_fit<16>();
static_assert(STAGES >= 2, "workers wait for a stage before they give up the one before");
using Shared = SharedWith<STAGES>;

// Tensor copies need whole pieces. Helpers copy any other operand, and read the scales of blocks.
constexpr bool IS_TALL_MAPPED = TALL_ALIGNMENT == 16, IS_WIDE_MAPPED = WIDE_ALIGNMENT == 16;
constexpr bool IS_MAPPED = IS_TALL_MAPPED && IS_WIDE_MAPPED, IS_HELPED = HAS_BLOCKS || !IS_MAPPED;
static_assert(SHARERS == 1 || IS_MAPPED, "only a tensor copy reaches two thread blocks");

// For a whole warp. One lane can arrive for all, since `is_elected` waits for the others.
static_assert(ARRIVING_LANES == 1 || ARRIVING_LANES == 32, "one lane arrives, or all do");
inline void arrive_together(Gate& gate, bool leads = is_elected()) {
    if (leads || ARRIVING_LANES > 1) gate.arrive();
}
"""
