"""The kernel for 16-bit x and weights that are blocked along it. Some warps feed, and most work.

Weights are the tall operand and tokens the narrow one. WARPS_DOWN warps share the rows, and the
length is divided among WARPS_DEEP of them in each of SPLIT thread blocks. A block's scale goes on
its weights if SCALES_WEIGHTS, and otherwise on its sum, in float32.
"""

SUMS = r"""
constexpr int SLICE = DEPTH / WARPS_DEEP;
constexpr int ROW_TILES = ROWS / WARPS_DOWN / 16, TOKEN_TILES = (TOKENS + 7) / 8;
constexpr int OWN_ROWS = 2 * ROW_TILES;
constexpr bool SCALES_SUMS = GROUP > 0 && !SCALES_WEIGHTS, SUMS_X = SCALES_SUMS && HAS_OFFSET;
static_assert(WORKERS == 32 * WARPS_DOWN * WARPS_DEEP, "each warp has a part");
static_assert(SLICE % STEP == 0, "warps take whole steps");
static_assert(!SCALES_SUMS || GROUP % STEP == 0, "a step's sum must lie within one block");
static_assert(!SCALES_WEIGHTS || GROUP % RUN == 0 || RUN % BLOCK == 0, "runs must fit blocks");
static_assert(!BY_WARPGROUPS || WARPS_DOWN % 4 == 0, "a warpgroup shares its x");

using TokenSums = float[TOKEN_TILES][4];
using TileSums = TokenSums[ROW_TILES];

template <typename T, typename Array, typename Work> inline void each_of(Array& array, Work work) {
    #pragma unroll
    for (int i = 0; i < sizeof(array) / sizeof(T); i++) work(((T*)array)[i]);
}

template <typename T, typename Array> inline void pin_all(Array& array) {
    each_of<T>(array, [](T& each) { pin(each); });
}

// Eight weights of each of a lane's rows, and the x that they meet.
struct Eight {
    u32 pairs[OWN_ROWS][4];

    uint4 tile(int r, int i) const {
        return {pairs[2 * r][i], pairs[2 * r + 1][i], pairs[2 * r][i + 1], pairs[2 * r + 1][i + 1]};
    }

    // `x_sums` gain the plain sum of x, for an offset to multiply. Unless `adds`, both start at 0.
    template <typename Row>
    void multiply(Row (&sums)[ROW_TILES], Row& x_sums, bool adds, u8* x, u32 place, int piece) {
        constexpr u32 ONE = pair_of_two_to(0);
        uint4 ones = {ONE, ONE, ONE, ONE};
        if constexpr (BY_WARPGROUPS) {
            pin_all<u32>(pairs);
            open_products();
            #pragma unroll
            for (int i = 0; i < 4; i += 2) {
                u32 further = Stage::x_place(0, piece + Stage::paired_piece(0, i));
                u64 b = name_matrix(x + place) + further / 16;
                #pragma unroll
                for (int r = 0; r < ROW_TILES; r++)
                    queue_product<INPUT>(sums[r], tile(r, i), b, adds || i);
                if (SUMS_X) queue_product<INPUT>(x_sums, ones, b, adds || i);
            }
            close_products();
        } else {
            auto clear = [](float& sum) { sum = 0; };
            if (!adds) each_of<float>(sums, clear), each_of<float>(x_sums, clear);
            #pragma unroll
            for (int t = 0; t < TOKEN_TILES; t++) {
                u32 b[4];
                load_matrices(b, Stage::at(x, place, Stage::x_place(8 * t, piece)));
                #pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    #pragma unroll
                    for (int r = 0; r < ROW_TILES; r++)
                        multiply_add<INPUT>(sums[r][t], tile(r, i), b[i], b[i + 1]);
                    if (SUMS_X) multiply_add<INPUT>(x_sums[t], ones, b[i], b[i + 1]);
                }
            }
        }
    }
};

// One lane's part of the tile's sums.
struct Sums {
    static constexpr int PITCH = ROWS + 4;  // So that a warp stores to different banks.
    using Stored = float[WARPS_DEEP][TOKENS][PITCH];

    const Product& product;
    const Tile& tile;
    u32 row, slice, first, code_place, x_place;
    TileSums totals = {};

    Sums(const Product& product, const Tile& tile) : product(product), tile(tile) {
        u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
        row = warp % WARPS_DOWN * (16 * ROW_TILES) + lane / 4;
        slice = WARPS_DEEP > 1 ? warp / WARPS_DOWN : 0;
        first = slice * SLICE + lane % 4 * RUN;
        code_place = Stage::code_place(row, first * BITS / 128) + first * BITS / 8 % 16;
        if (BY_WARPGROUPS) lane = 0;
        u32 piece = slice * SLICE / 8 + Stage::paired_piece(0, lane / 8);
        x_place = Stage::x_place(lane % 8 % TOKENS, piece);
    }

    // Of one of this lane's rows, `place` positions beyond its first in the stage at `start`.
    Block block(Stage& stage, u32 start, int own_row, int place) const {
        u32 phase = DEPTH % BLOCK && BLOCK % DEPTH ? start % BLOCK : 0;
        u32 group = DEPTH % BLOCK ? (phase + first + place) / BLOCK : first / BLOCK + place / BLOCK;
        return stage.block(product, tile, start, row + 8 * own_row, group);
    }

    template <bool STAY_LOW> void add_step(TileSums& sums, TokenSums& x_sums, bool adds,
                                           Stage& stage, u32 start, int step) const {
        using Run = Words<RUN * BITS / 32>;
        Run runs[OWN_ROWS];
        PairScale<STAY_LOW> scales[OWN_ROWS];
        #pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            u32 further = Stage::code_place(8 * r, step * BITS / 128);
            runs[r] = *(const Run*)Stage::at(stage.codes, code_place, further);
        }
        #pragma unroll
        for (int k = 0; k < RUN; k += 8) {
            // Decoding overlaps the last batch, and reuses the registers of the one before.
            if constexpr (BY_WARPGROUPS) await_products<1>();
            Eight eight;
            #pragma unroll
            for (int r = 0; r < OWN_ROWS; r++) {
                if (SCALES_WEIGHTS && k % BLOCK == 0) scales[r] = block(stage, start, r, step + k);
                #pragma unroll
                for (int i = 0; i < 4; i++) {
                    u32 codes = pair_of_codes<STAY_LOW>(runs[r].words + k * BITS / 32, i);
                    eight.pairs[r][i] = SCALES_WEIGHTS ? scales[r].apply(codes) : codes;
                }
            }
            int piece = step / 8 + Stage::paired_piece(k / 8, 0);
            eight.multiply(sums, x_sums, adds || k, stage.x, x_place, piece);
        }
    }

    template <bool STAY_LOW> void add(Stage& stage, u32 start) {
        // As far as no block ends.
        constexpr int SPAN = SCALES_SUMS && (GROUP & -GROUP) < SLICE ? GROUP & -GROUP : SLICE;
        #pragma unroll
        for (int span = 0; span < SLICE; span += SPAN) {
            TileSums parts;
            TokenSums x_sums;
            TileSums& sums = SCALES_SUMS ? parts : totals;
            #pragma unroll
            for (int step = span; step < span + SPAN; step += STEP)
                add_step<STAY_LOW>(sums, x_sums, !SCALES_SUMS || step > span, stage, start, step);
            if constexpr (BY_WARPGROUPS) {
                await_products<0>();
                pin_all<float>(sums);
                if (SUMS_X) pin_all<float>(x_sums);
            }
            #pragma unroll
            for (int r = 0; r < OWN_ROWS * SCALES_SUMS; r++) {
                auto [scale, offset] = block(stage, start, r, span);
                #pragma unroll
                for (int i = 0; i < 2 * TOKEN_TILES; i++) {
                    int t = i / 2, corner = r % 2 * 2 + i % 2;
                    float& total = totals[r / 2][t][corner];
                    total = fmaf(parts[r / 2][t][corner], decode_scale(scale), total);
                    if (SUMS_X) total = fmaf(x_sums[t][corner], offset, total);
                }
            }
        }
    }

    void store(Stored& stored) const {
        #pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            #pragma unroll
            for (int i = 0; i < 2 * TOKEN_TILES; i++) {
                u32 token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
                if (TOKENS >= 8 || token < TOKENS)
                    stored[slice][token][row + 8 * r] = totals[r / 2][i / 2][r % 2 * 2 + i % 2];
            }
        }
    }
};
"""

MULTIPLY = r"""
struct Shared {
    union {
        Stage stages[STAGES];
        Sums::Stored sums;
    };
    float line_scales[ROWS], biases[ROWS];
    Gate filled[STAGES];  // The barrier of a stage's number says that it has been emptied.
    bool has_large_scale[STAGES][FEEDERS / 32];  // As each feeding warp saw it.
};
static_assert(sizeof(Shared) == SHARED_BYTES, "Python sets other shared memory aside");

// Which stage is next, and which opening of its gate.
struct Turn {
    int stage = 0;
    u32 parity = 0;

    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

inline void feed(Shared& shared, const Product& product, const Tile& tile, int start, int end) {
    constexpr int IN_FLIGHT = STAGES - 1;
    keep_registers<FEEDER_REGISTERS>();
    Feed feed(product, tile, start);
    if (start < end) feed.scales.fetch(product, start);
    await_earlier_kernel();
    Turn filling, arriving;
    #pragma unroll 1
    for (int position = start - IN_FLIGHT * DEPTH; position < end; position += DEPTH) {
        if (position >= start) {
            Stage& stage = shared.stages[arriving.stage];
            await_copies<IN_FLIGHT - 1>();
            feed.pair_up(stage);
            if constexpr (WATCHES_SCALES) {
                bool is_large = __any_sync(ALL_LANES, feed.scales.has_top_bit(stage.scales));
                if (threadIdx.x % 32 == 0)
                    shared.has_large_scale[arriving.stage][(threadIdx.x - WORKERS) / 32] = is_large;
            }
            if constexpr (BY_WARPGROUPS) publish_to_products();
            shared.filled[arriving.stage].arrive();
            arriving.advance();
        }
        if (feed.start < end) {
            if (position > start) await_barrier<THREADS>(filling.stage);
            feed.fill(shared.stages[filling.stage], product);
            filling.advance();
        }
        close_copies();
    }
}

// While an earlier kernel ends, the first stages' codes can come as far as the L2 cache.
inline void fetch_codes(const Product& product, const Tile& tile, int start, int end) {
    constexpr int AHEAD = (STAGES - 1) * DEPTH < 512 ? 512 : (STAGES - 1) * DEPTH;
    int first = start / 8 * BITS, last = min(end, start + AHEAD) / 8 * BITS;
    int bytes = CODE_ALIGNMENT == 16 ? min(last, (int)product.line_bytes) - first : 0;
    int row = threadIdx.x % 32 * (WORKERS / 32) + threadIdx.x / 32;  // Lanes must take turns.
    static_assert(ROWS <= WORKERS, "a worker fetches one row");
    if (row < tile.rows && bytes > 0)
        fetch_to_cache(product.codes(tile.expert, tile.first_row + row) + first, bytes);
}

// Add up the sums of all warps and blocks that divided the length, always in the same order.
inline void finish(const Shared& shared, const Product& product, const Tile& tile, int rank) {
    constexpr float RESTORE = two_to(-WEIGHT_POWER);
    constexpr u32 FOURS = ROWS / 4;
    using Four = Words<OUTPUT == FLOAT64 ? 8 : OUTPUT == FLOAT32 ? 4 : 2>;
    u8* array = product.operands.array<u8>(PRODUCT);
    #pragma unroll 4
    for (u32 i = rank * WORKERS + threadIdx.x; i < tile.tokens * FOURS; i += SPLIT * WORKERS) {
        int token = i / FOURS, row = i % FOURS * 4;
        float values[4] = {};
        #pragma unroll
        for (int part = 0; part < SPLIT * WARPS_DEEP; part++) {
            const float* own = &shared.sums[part % WARPS_DEEP][token][row];
            float4 four = *in_block<SPLIT>(part / WARPS_DEEP, (const float4*)own);
            values[0] += four.x, values[1] += four.y, values[2] += four.z, values[3] += four.w;
        }
        i64 index = (tile.first_token + token) * product.rows + tile.first_row + row;
        Four four;
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            float value = values[j] * RESTORE * shared.line_scales[row + j];
            value += shared.biases[row + j];
            if (PRODUCT_ALIGNED) write_value(&four, j, value);
            else if (row + j < tile.rows) write_value(array, index + j, value);
        }
        if (PRODUCT_ALIGNED && row < tile.rows) ((Four*)array)[index / 4] = four;
    }
}

inline void work(Shared& shared, const Product& product, const Tile& tile, int start, int end) {
    take_registers<WORKER_REGISTERS>();
    fetch_codes(product, tile, start, end);
    await_earlier_kernel();
    if (int row = threadIdx.x; row < ROWS) {
        bool exists = row < tile.rows && tile.has_weights;
        float line_scale = exists ? product.line_scale(tile.expert, tile.first_row + row) : 0;
        shared.biases[row] = exists ? product.bias(tile.expert, tile.first_row + row) : 0;
        shared.line_scales[row] = line_scale;
    }
    Sums sums(product, tile);
    #pragma unroll 1
    for (Turn turn; start < end; start += DEPTH, turn.advance()) {
        Stage& stage = shared.stages[turn.stage];
        shared.filled[turn.stage].await(turn.parity);
        // Asked of the whole warp, so that the compiler knows that the lanes agree.
        if (WATCHES_SCALES && !__any_sync(ALL_LANES, *(u32*)shared.has_large_scale[turn.stage]))
            sums.add<WATCHES_SCALES>(stage, start);
        else sums.add<IS_FLOAT4 && HAS_GLOBAL_SCALE>(stage, start);
        if (start + STAGES * DEPTH < end) pass_barrier<THREADS>(turn.stage);
    }
    sync_threads<WORKERS>();
    sums.store(shared.sums);
    sync_threads<WORKERS, SPLIT>();
    finish(shared, product, tile, blockIdx.x % SPLIT);
    if (SPLIT > 1) sync_threads<WORKERS, SPLIT>();  // A block's memory goes when it ends.
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    multiply_tiles(const __grid_constant__ Product product) {
    extern __shared__ Shared memory[];
    Shared& shared = *memory;
    admit_next_kernel();
    if (OFFSETS >= 0) await_earlier_kernel();
    Tile tile(product, blockIdx.x / SPLIT);
    if (!tile.tokens) return;
    u32 stages = ((u32)product.length + DEPTH - 1) / DEPTH * tile.has_weights;
    u32 rank = blockIdx.x % SPLIT;
    int start = stages * rank / SPLIT * DEPTH, end = stages * (rank + 1) / SPLIT * DEPTH;
    if (threadIdx.x < STAGES) shared.filled[threadIdx.x].expect(FEEDERS);
    __syncthreads();
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= WORKERS) feed(shared, product, tile, start, end);
    else work(shared, product, tile, start, end);
}
"""
