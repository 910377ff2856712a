"""The tensor cores' kernel for a dense x. Some warps feed, and most work.

Weights are the tall operand and tokens the narrow one. WARPS_DOWN warps share the rows, and the
length is divided among WARPS_DEEP of them in each of SPLIT thread blocks. A block's scale goes on
its weights if SCALES_WEIGHTS or if they have digits, and otherwise on its sum, in float32.
"""

SUMS = r"""
constexpr int SLICE = DEPTH / WARPS_DEEP;
constexpr int ROW_TILES = ROWS / WARPS_DOWN / 16, TOKEN_TILES = (X_LINES + 7) / 8;
constexpr int OWN_ROWS = 2 * ROW_TILES, ROW_STEP = ACROSS_ROWS ? 1 : 8;
constexpr int OWN_COLUMNS = X_LINES > 1 ? 2 * TOKEN_TILES : 1;  // A lane's sums in each row.
constexpr bool SCALES_SUMS = GROUP > 0 && !SCALES_WEIGHTS && WEIGHT_DIGITS == 1;
// A transposed matrix of 16-bit entries then has the codes of a lane's four rows in two lines.
constexpr bool LOADS_TURNED = ACROSS_ROWS && BITS == 4 && OWN_ROWS == 4;
constexpr bool SUMS_X = SCALES_SUMS && HAS_OFFSET;
// The tensor cores round their sums towards zero, which over a whole length would show in float32.
constexpr bool STARTS_AFRESH = SCALES_SUMS || X_SPAN || INPUT == FLOAT32;
// Between the factors of a block of x goes the scale of b, even one that could otherwise wait.
constexpr bool HOLDS_LINE_SCALES = X_IS_BLOCKED && !GROUP;
static_assert(WORKERS == 32 * WARPS_DOWN * WARPS_DEEP, "each warp has a part");
static_assert(SLICE % STEP == 0, "warps take whole steps");
static_assert(!SCALES_SUMS || (GROUP % STEP == 0 && !ACROSS_ROWS), "a step must have one scale");
static_assert(X_SPAN % STEP == 0 && (!X_SPAN || !SCALES_WEIGHTS), "and one of x");
static_assert(GROUP % 8 == 0, "eight codes lie within one block");
static_assert(!ACROSS_ROWS || OWN_ROWS <= 4, "a lane takes up to a word of each line");
static_assert(!BY_WARPGROUPS || WARPS_DOWN % 4 == 0, "a warpgroup shares its x");

using TokenSums = float[TOKEN_TILES][4];
using TileSums = TokenSums[ROW_TILES];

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
                u32 further = XPlaces::of(0, piece + XPlaces::paired(0, i));
                u64 b = name_matrix(x + place) + further / 16;
                #pragma unroll
                for (int r = 0; r < ROW_TILES; r++)
                    queue_product(sums[r], tile(r, i), b, adds || i);
                if (SUMS_X) queue_product(x_sums, ones, b, adds || i);
            }
            close_products();
        } else {
            auto clear = [](float& sum) { sum = 0; };
            if (!adds) each_of<float>(sums, clear), each_of<float>(x_sums, clear);
            #pragma unroll
            for (int t = 0; t < TOKEN_TILES; t++) {
                u32 b[4];
                load_matrices<false>(b, XPlaces::at(x, place, XPlaces::of(8 * t, piece)));
                #pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    #pragma unroll
                    for (int r = 0; r < ROW_TILES; r++)
                        multiply_add<OPERAND>(sums[r][t], tile(r, i), b[i], b[i + 1]);
                    if (SUMS_X) multiply_add<OPERAND>(x_sums[t], ones, b[i], b[i + 1]);
                }
            }
        }
    }
};

// One lane's part of the tile's sums.
struct Sums {
    static constexpr int PITCH = ROWS + 4;  // So that a warp stores to different banks.
    using Stored = float[WARPS_DEEP][X_LINES][PITCH];

    const Product& product;
    const Tile& tile;
    u32 row, slice, first, code_place, x_place;
    float line_scales[OWN_ROWS];
    TileSums totals = {};

    Sums(const Product& product, const Tile& tile) : product(product), tile(tile) {
        u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
        row = warp % WARPS_DOWN * (16 * ROW_TILES) + lane / 4 * (ACROSS_ROWS ? OWN_ROWS : 1);
        slice = WARPS_DEEP > 1 ? warp / WARPS_DOWN : 0;
        first = slice * SLICE + lane % 4 * (ACROSS_ROWS ? 2 : RUN);
        u32 line = ACROSS_ROWS ? first : row, bit = (ACROSS_ROWS ? row : first) * BITS;
        if (LOADS_TURNED) line = slice * SLICE + lane, bit = bit / 128 * 128;
        code_place = CodePlaces::of(line, bit / 128) + bit / 8 % 16;
        if (BY_WARPGROUPS) lane = 0;
        u32 piece = slice * SLICE / 8 + XPlaces::paired(0, lane / 8);
        x_place = XPlaces::of(lane % 8 % X_LINES, piece);
        for (int r = 0; r < OWN_ROWS * HOLDS_LINE_SCALES; r++) {
            i64 own = tile.first_row + min((int)row + 8 * r, tile.rows - 1);
            line_scales[r] = tile.has_weights ? product.b().line_scale(tile.expert, own) : 0;
        }
    }

    // Of one of this lane's rows, `place` positions beyond its first in the stage at `start`.
    Block block(Stage& stage, u32 start, int own_row, int place) const {
        u32 along = ACROSS_ROWS ? row : first, further = ACROSS_ROWS ? 0 : place;
        u32 first_code = ACROSS_ROWS ? tile.first_row : start;
        u32 phase = REACH % BLOCK && BLOCK % REACH ? first_code % BLOCK : 0;
        u32 group =
            REACH % BLOCK ? (phase + along + further) / BLOCK : along / BLOCK + further / BLOCK;
        int line = ACROSS_ROWS ? first + place : row + 8 * own_row;
        return stage.block(product, tile, start, line, group);
    }

    // The codes of this lane's rows in the line that is `place` positions beyond its first.
    u32 codes_across(Stage& stage, int place) const {
        constexpr int WIDTH = OWN_ROWS * BITS;
        const u8* own = stage.codes + CodePlaces::of(place, 0);
        if (WIDTH == 32) return *(const u32*)(own + code_place);
        if (WIDTH == 16) return *(const u16*)(own + code_place);
        const u32* words = (const u32*)(own + code_place / 4 * 4);
        return __funnelshift_r(words[0], words[1], row * BITS);
    }

    // Eight codes of each of a lane's rows, or else its rows' codes in each of four pairs of lines.
    static constexpr int SETS = ACROSS_ROWS ? 4 : OWN_ROWS;
    static constexpr int PAIRS_IN_SET = ACROSS_ROWS ? OWN_ROWS : 4;

    template <bool STAY_LOW, int RUN_WORDS = ACROSS_ROWS ? 2 : RUN * BITS / 32>
    void add_step(TileSums& sums, TokenSums& x_sums, bool adds, Stage& stage, u32 start,
                  int step) const {
        constexpr int SAME_SCALE = BLOCK % RUN ? BLOCK & -BLOCK : RUN;
        using Run = Words<RUN_WORDS>;
        Run runs[SETS];
        Block blocks[SETS][2];
        PairScale<STAY_LOW> scales[SETS];
        u32 turned[4];
        if (LOADS_TURNED)
            load_matrices<true>(turned, stage.codes + code_place + CodePlaces::of(step, 0));
        #pragma unroll
        for (int set = 0; set < SETS; set++) {
            if constexpr (LOADS_TURNED) {
                runs[set] =
                    PAIRS_IN_TURN ? merged_fours(turned[set], turned[set] >> 16) : Run{turned[set]};
            } else if constexpr (ACROSS_ROWS) {
                int place = step + 8 * set;
                runs[set] =
                    merged_fours(codes_across(stage, place), codes_across(stage, place + 1));
            } else {
                u32 further = CodePlaces::of(8 * set, step * BITS / 128);
                runs[set] = *(const Run*)CodePlaces::at(stage.codes, code_place, further);
            }
        }
        #pragma unroll
        for (int k = 0; k < RUN; k += 8) {
            float weights[SETS][4][2];
            #pragma unroll
            for (int digit = 0; digit < WEIGHT_DIGITS; digit++) {
                // Decoding overlaps the last batch, and reuses the registers of the one before.
                if constexpr (BY_WARPGROUPS) await_products<1>();
                Eight eight;
                #pragma unroll
                for (int set = 0; set < SETS; set++) {
                    if (!SCALES_SUMS && !digit && k % SAME_SCALE == 0) {
                        int place = step + (ACROSS_ROWS ? 8 * set : k);
                        blocks[set][0] = block(stage, start, set, place);
                        blocks[set][1] =
                            ACROSS_ROWS ? block(stage, start, set, place + 1) : blocks[set][0];
                        if constexpr (SCALES_WEIGHTS)
                            scales[set] = {blocks[set][0], blocks[set][1]};
                    }
                    EightCodes codes = {runs[set].words, k * BITS};
                    #pragma unroll
                    for (int i = 0; i < PAIRS_IN_SET; i++) {
                        u32& pair = ACROSS_ROWS ? eight.pairs[i][set] : eight.pairs[set][i];
                        if constexpr (WEIGHT_DIGITS > 1) {
                            float (&two)[2] = weights[set][i];
                            for (int half = 0; half < 2 * !digit; half++)
                                two[half] = blocks[set][half].weight(codes, member(i, half));
                            pair = take_digits(two[0], two[1], false);
                        } else {
                            pair = pair_of_codes<STAY_LOW>(codes, i);
                            if (SCALES_WEIGHTS) pair = scales[set].apply(pair);
                        }
                    }
                }
                int piece = step / 8 + XPlaces::paired(k / 8, 0);
                eight.multiply(sums, x_sums, adds || k || digit, stage.x, x_place, piece);
            }
        }
    }

    template <bool STAY_LOW> void add(Stage& stage, u32 start) {
        // As far as no block ends.
        constexpr int LENGTHS = SLICE | SCALES_SUMS * GROUP | X_SPAN, SPAN = LENGTHS & -LENGTHS;
        #pragma unroll
        for (int span = 0; span < SLICE; span += SPAN) {
            TileSums parts;
            TokenSums x_sums;
            TileSums& sums = STARTS_AFRESH ? parts : totals;
            #pragma unroll
            for (int step = span; step < span + SPAN; step += STEP)
                add_step<STAY_LOW>(sums, x_sums, !STARTS_AFRESH || step > span, stage, start, step);
            if constexpr (BY_WARPGROUPS) {
                await_products<0>();
                pin_all<float>(sums);
                if (SUMS_X) pin_all<float>(x_sums);
            }
            if constexpr (STARTS_AFRESH) add_scaled(parts, x_sums, stage, start, span);
        }
    }

    // The token, or the digit of one, of a lane's sum i in a row.
    static u32 column(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

    void add_scaled(const TileSums& parts, const TokenSums& x_sums, Stage& stage, u32 start,
                    int span) {
        TokenScale of_x[OWN_COLUMNS];
        if constexpr (X_SPAN > 0)
            for (int i = 0; i < OWN_COLUMNS; i++)
                of_x[i] = stage.x_scales((slice * SLICE + span) / X_SPAN)[column(i) % TOKENS];
        #pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            auto [scale, offset] = SCALES_SUMS ? block(stage, start, r, span) : Block{};
            float step = SCALES_SUMS ? decode_scale(scale) : HOLDS_LINE_SCALES ? line_scales[r] : 1;
            #pragma unroll
            for (int i = 0; i < OWN_COLUMNS; i++) {
                int t = i / 2, corner = r % 2 * 2 + i % 2;
                float &total = totals[r / 2][t][corner], part = parts[r / 2][t][corner];
                if (X_SPAN) part *= of_x[i].early;
                if (X_IS_BLOCKED) total = fmaf(part * step, of_x[i].late, total);
                else total = fmaf(part, step, total);
                if (SUMS_X) total = fmaf(x_sums[t][corner], offset, total);
            }
        }
    }

    void store(Stored& stored) const {
        #pragma unroll
        for (int r = 0; r < OWN_ROWS; r++) {
            #pragma unroll
            for (int i = 0; i < OWN_COLUMNS; i++)
                if (X_LINES % 8 == 0 || column(i) < X_LINES)
                    stored[slice][column(i)][row + ROW_STEP * r] =
                        totals[r / 2][i / 2][r % 2 * 2 + i % 2];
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
    u32 of_tokens[TOKENS + TOKENS % 2];  // The bits of each scale, or of the amax that gives it.
    Gate filled[STAGES];  // The barrier of a stage's number says that it has been emptied.
    bool has_large_scale[STAGES][FEEDERS / 32];  // As each feeding warp saw it.
};
static_assert(sizeof(Shared) == SHARED_BYTES, "Python sets other shared memory aside");
static_assert(sizeof(Product) == ARGUMENT_BYTES, "Python packs another Product");

inline void feed(Shared& shared, const Product& product, const Tile& tile, int start, int end) {
    constexpr int IN_FLIGHT = STAGES - 1;
    keep_registers<FEEDER_REGISTERS>();
    Window window(product, tile, start);
    Feed feed(product, tile, start, window);
    if (start < end) feed.blocks.scales.fetch(product, window.first_code);
    await_earlier_kernel();
    feed.coded.load(product, tile);
    Turn<STAGES> filling, arriving;
    #pragma unroll 1
    for (int position = start - IN_FLIGHT * DEPTH; position < end; position += DEPTH) {
        if (position >= start) {
            Stage& stage = shared.stages[arriving.place];
            if (X_IS_CODED && position == start) {
                if (MEASURES_TOKENS) await_barrier<THREADS>(STAGES);
                feed.coded.start(shared.of_tokens);
            }
            await_copies<IN_FLIGHT - 1>();
            feed.pair_up(stage);
            feed.coded.write_scales(stage, product, position);
            if constexpr (WATCHES_SCALES) {
                bool is_large = __any_sync(ALL_LANES, feed.blocks.scales.has_top_bit(stage.scales));
                if (threadIdx.x % 32 == 0)
                    shared.has_large_scale[arriving.place][(threadIdx.x - WORKERS) / 32] = is_large;
            }
            if constexpr (BY_WARPGROUPS) publish_to_products();
            shared.filled[arriving.place].arrive();
            arriving.advance();
        }
        if (feed.start < end) {
            if (position > start) await_barrier<THREADS>(filling.place);
            feed.fill(shared.stages[filling.place], product, tile);
            filling.advance();
        }
        close_copies();
    }
}

// While an earlier kernel ends, the first stages' codes can come as far as the L2 cache.
inline void fetch_codes(const Product& product, const Tile& tile, int start, int end) {
    constexpr int AHEAD = (STAGES - 1) * DEPTH < 512 ? 512 : (STAGES - 1) * DEPTH;
    int first = start / 8 * BITS, last = min(end, start + AHEAD) / 8 * BITS;
    int bytes = CODE_ALIGNMENT == 16 ? min(last, (int)product.b_extent.line_bytes) - first : 0;
    int row = threadIdx.x % 32 * (WORKERS / 32) + threadIdx.x / 32;  // Lanes must take turns.
    static_assert(ROWS <= WORKERS, "a worker fetches one row");
    if (row < tile.rows && bytes > 0)
        fetch_to_cache(product.b().codes(tile.expert, tile.first_row + row) + first, bytes);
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
        for (int part = 0; part < X_DIGITS * SPLIT * WARPS_DEEP; part++) {
            int digit = X_DIGITS - 1 - part / (SPLIT * WARPS_DEEP);
            const float* own = &shared.sums[part % WARPS_DEEP][digit * TOKENS + token][row];
            float4 four = *in_block<SPLIT>(part / WARPS_DEEP % SPLIT, (const float4*)own);
            values[0] += four.x, values[1] += four.y, values[2] += four.z, values[3] += four.w;
        }
        i64 index = (tile.first_output + token) * product.rows + tile.first_row + row;
        Four four;
        TokenScale of_x = {1, 1};
        if (X_IS_CODED && !X_IS_BLOCKED && tile.has_weights) {
            u32 bits = shared.of_tokens[token];
            of_x = TokenScale::of(CASTS_X ? scale_for_amax(bits).step : float_of(bits));
        }
        float early = IS_HALF && !X_SPAN ? of_x.early : 1;  // Otherwise the sums have it.
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            float value = values[j] * RESTORE * early * shared.line_scales[row + j] * of_x.late;
            value += shared.biases[row + j];
            if (PRODUCT_ALIGNED) write_value(&four, j, value);
            else if (row + j < tile.rows) write_value(array, index + j, value);
        }
        if (PRODUCT_ALIGNED && row < tile.rows) ((Four*)array)[index / 4] = four;
    }
}

inline void work(Shared& shared, const Product& product, const Tile& tile, int start, int end) {
    take_registers<WORKER_REGISTERS>();
    if constexpr (!ACROSS_ROWS) fetch_codes(product, tile, start, end);
    await_earlier_kernel();
    if (int row = threadIdx.x; row < ROWS) {
        bool exists = row < tile.rows && tile.has_weights;
        i64 line = ACROSS_ROWS ? 0 : tile.first_row + row;
        float line_scale = exists ? product.b().line_scale(tile.expert, line) : 0;
        shared.biases[row] = exists ? product.bias(tile.expert, tile.first_row + row) : 0;
        shared.line_scales[row] = HOLDS_LINE_SCALES ? 1 : line_scale;
    }
    // It is stored last, so that nothing waits for it.
    bool has_token = X < 0 && !X_IS_BLOCKED && threadIdx.x < tile.tokens;
    float token_scale = has_token ? product.a().line_scale(0, tile.first_token + threadIdx.x) : 0;
    if constexpr (MEASURES_TOKENS) {
        measure_tokens(shared.of_tokens, product, tile);
        if (start < end) pass_barrier<THREADS>(STAGES);
    }
    Sums sums(product, tile);
    #pragma unroll 1
    for (Turn<STAGES> turn; start < end; start += DEPTH, turn.advance()) {
        Stage& stage = shared.stages[turn.place];
        shared.filled[turn.place].await(turn.parity);
        // Asked of the whole warp, so that the compiler knows that the lanes agree.
        if (WATCHES_SCALES && !__any_sync(ALL_LANES, *(u32*)shared.has_large_scale[turn.place]))
            sums.add<WATCHES_SCALES>(stage, start);
        else sums.add<STAYS_LOW>(stage, start);
        if (start + STAGES * DEPTH < end) pass_barrier<THREADS>(turn.place);
    }
    if (has_token) shared.of_tokens[threadIdx.x] = bits_of(token_scale);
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
    Tile tile = Tile::numbered(product, blockIdx.x / SPLIT);
    if (!tile.tokens) return;
    u32 stages = ((u32)product.length + DEPTH - 1) / DEPTH * tile.has_weights;
    u32 rank = blockIdx.x % SPLIT;
    int start = stages * rank / SPLIT * DEPTH, end = stages * (rank + 1) / SPLIT * DEPTH;
    if (threadIdx.x < STAGES) shared.filled[threadIdx.x].expect(FEEDERS);
    if (MEASURES_TOKENS && threadIdx.x < TOKENS) shared.of_tokens[threadIdx.x] = 0;
    __syncthreads();
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= WORKERS) feed(shared, product, tile, start, end);
    else work(shared, product, tile, start, end);
}
"""
