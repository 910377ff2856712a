"""Kernels for blocks that run across memory, for square blocks, and for both directions at once.

A thread block holds a tile of up to 128 × 128 in registers, DEPTH chunks to a thread, one above
another. Turning the tile through shared memory leaves its transpose held in the same way, so one
piece of code serves both directions.
"""

WALK = r"""
constexpr int TILE = 128, LANES = TILE / WIDTH, DEPTH = TILE * LANES / THREADS;
static_assert(THREADS == 256 && SIDES == 2, "turning a tile takes eight warps and two extents");
static_assert(TILE_ROWS <= TILE && TILE_COLUMNS <= TILE && TEAM <= LANES, "a tile is 128 x 128");

static_assert(!ROW_TEAM && !ADDS, "an earlier pass adds any residual and measures a norm's rows");
static_assert(TILE_ROWS % (RUN_LANES * WIDTH) + TILE_COLUMNS % (RUN_LANES * WIDTH) == 0,
              "a tile holds whole runs");

// With a rotation each side has its own tensor-wide amaxes, the turned side's after the straight's.
template <typename S> inline Index first_amax(const Job& job) {
    return HADAMARD && S::IS_TURNED && Straight::AXIS ? job.tensors() : 0;
}

inline int lane_across() { return threadIdx.x % LANES; }
inline int first_row_in_tile() { return threadIdx.x / LANES * DEPTH; }

struct Tile {
    const Job& job;
    Index matrix, top, left;

    Tile(const Job& job, u32 block) : job(job) {
        auto [band, across] = job.across.divide(block);
        Division down = BATCH_DIMS ? job.down.divide(band) : Division{0, band};
        matrix = down.quotient, top = down.remainder * TILE_ROWS, left = across * TILE_COLUMNS;
    }

    // A tile is trimmed to whole blocks; the threads beyond it get NO_ROW.
    template <typename S> Place place(int chunk) const {
        const Extent& extent = S::extent(job);
        int down = first_row_in_tile() + chunk, across = lane_across() * WIDTH;
        bool is_inside = down < (S::IS_TURNED ? TILE_COLUMNS : TILE_ROWS) &&
                         across < (S::IS_TURNED ? TILE_ROWS : TILE_COLUMNS) &&
                         (!BATCH_DIMS || matrix < job.batch[0]);
        Index row = is_inside ? (S::IS_TURNED ? left : top) + down : NO_ROW;
        Index column = (S::IS_TURNED ? top : left) + across;
        return {matrix, row, column, row < extent.rows ? count_before(extent.length, column) : 0};
    }

    void load(Input (&chunks)[DEPTH]) const {
        const Extent& extent = Straight::extent(job);
        auto source = [&](int i) {
            Place at = place<Straight>(i);
            // Rows below the last repeat it, so that turned chunks are filled as partial ones are.
            if (HAS_OFFSET && at.row != NO_ROW && at.row >= extent.rows && extent.rows > 0)
                at.row = extent.rows - 1, at.count = count_before(extent.length, at.column);
            return at;
        };
        #pragma unroll
        for (int i = 0; i < DEPTH; i++) chunks[i] = load_x(job, source(i));
        fuser<DEPTH>(job, [&](int i) -> Input& { return chunks[i]; }, source).run();
    }

    template <typename S> void rotate(Values (&chunks)[DEPTH], const Input (&loaded)[DEPTH]) const {
        #pragma unroll
        for (int i = 0; i < DEPTH; i++) chunks[i] = rotated<S>(job, place<S>(i), loaded[i]);
    }

    template <typename S> void store(const Output (&chunks)[DEPTH]) const {
        #pragma unroll
        for (int i = 0; i < DEPTH; i++) store_values(job, place<S>(i), chunks[i]);
    }
};

// 32 KiB holds a tile of 16-bit values, or every other row of a 32-bit one. Each WIDTH rows are
// followed by 16 spare bytes, which puts the lanes that read down a column in different banks.
inline uint4* staging() {
    __shared__ uint4 memory[TILE * TILE / 8 + LANES];
    return memory;
}

template <Dtype TYPE>
inline void turn(Chunk<TYPE> (&chunks)[DEPTH], bool staging_was_used = false) {
    constexpr int PASSES = Chunk<TYPE>::PAIRED ? 1 : 2, WORDS = Chunk<TYPE>::WORDS;
    constexpr int ROW_WORDS = WORDS * LANES, RUN = DEPTH * WORDS / WIDTH;
    // With `first` apart, a thread's rows share one address in a register.
    auto row_start = [](int first, int further) {
        return (u32*)staging() + first / PASSES * ROW_WORDS + first / WIDTH * 4 +
               further / PASSES * ROW_WORDS;
    };
    u32 runs[WIDTH][RUN];  // This thread's DEPTH columns, in each of its WIDTH rows.
    #pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        if (pass > 0 || staging_was_used) __syncthreads();
        #pragma unroll
        for (int i = pass; i < DEPTH; i += PASSES) {
            u32* target = row_start(first_row_in_tile(), i) + lane_across() * WORDS;
            store_words<WORDS, true>(target, chunks[i].words);
        }
        __syncthreads();
        #pragma unroll
        for (int j = pass; j < WIDTH; j += PASSES) {
            u32* source = row_start(lane_across() * WIDTH, j) + threadIdx.x / LANES * RUN;
            load_words<RUN, true>(runs[j], source);
        }
    }
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        for (int w = 0; w < WORDS; w++) {
            if constexpr (PASSES == 2) chunks[i].words[w] = runs[w][i];
            else
                chunks[i].words[w] = __byte_perm(runs[2 * w][i / 2], runs[2 * w + 1][i / 2],
                                                 i % 2 ? 0x7632 : 0x5410);
        }
    }
}

// Merge over the TEAM lanes that share a block in one row. TEAM need not be a power of two:
// taking a maximum twice does no harm, so the lanes pass their values round a ring.
inline void merge_along_row(Statistics& statistics) {
    if constexpr ((TEAM & (TEAM - 1)) == 0) return merge_team<(TEAM & -TEAM)>(statistics);
    int member = lane_across() % TEAM, first = threadIdx.x % 32 - member;
    for (int distance = 1; distance < TEAM; distance *= 2)
        statistics.merge_lane(first + (member + distance) % TEAM);
}

template <typename S, Dtype TYPE>
inline Statistics measure_all(const Tile& tile, const Chunk<TYPE> (&chunks)[DEPTH]) {
    Statistics statistics = Statistics::of_nothing();
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) statistics.merge(measure(chunks[i], tile.place<S>(i)));
    return statistics;
}
"""

MEASURE = r"""
template <typename S> inline void publish_side(const Tile& tile, const Input (&loaded)[DEPTH]) {
    const Job& job = tile.job;
    Values chunks[DEPTH];
    tile.rotate<S>(chunks, loaded);
    u32* amaxes = job.operands.array<u32>(STATISTICS) + first_amax<S>(job);
    if (!LONG_BLOCKS && !STACKED) return publish_tensor_amax(measure_all<S>(tile, chunks), amaxes);
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        Place place = tile.place<S>(i);
        Statistics statistics = measure(chunks[i], place);
        merge_along_row(statistics);
        if (place.count && lane_across() % TEAM == 0)
            statistics.publish(LONG_BLOCKS ? block_keys<S>(job, place)
                                           : amaxes + tensor_of<S>(job, place));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    measure_tiles(const __grid_constant__ JobTable table) {
    u32 block = gridDim.x - 1 - blockIdx.x;  // Backwards, for the L2 cache, as in measure_rows.
    const Job& job = table.find(block);
    await_earlier_kernel();
    if (job.operands.is_noop() || job.operands.has_delayed_scale()) return;
    Tile tile(job, block);
    Input chunks[DEPTH];
    tile.load(chunks);
    if (Straight::AXIS) publish_side<Straight>(tile, chunks);
    // Unless they are rotated, both sides have the same tensor-wide amax.
    if (Turned::AXIS && (HADAMARD || LONG_BLOCKS || !Straight::AXIS))
        turn(chunks), publish_side<Turned>(tile, chunks);
}
"""

QUANTIZE = r"""
static_assert(!MEASURES_BLOCKS || GROUP == TEAM * WIDTH, "a team must hold a whole block");
static_assert(!SQUARE || (WIDTH == 16 && TILE % TEAM == 0), "squares are merged warp by warp");

// The statistics of the square block that this thread's chunks lie in. A warp holds 16 rows.
template <typename S, Dtype TYPE>
inline Statistics measure_square(const Tile& tile, const Chunk<TYPE> (&chunks)[DEPTH]) {
    Statistics statistics = measure_all<S>(tile, chunks);
    merge_along_row(statistics);
    for (int distance = LANES; distance < 32; distance *= 2) statistics.merge_partner(distance);
    if (TEAM > 1) {
        __shared__ Statistics warps[THREADS / 32][LANES];
        if (threadIdx.x % 32 < LANES) warps[threadIdx.x / 32][lane_across()] = statistics;
        __syncthreads();
        for (int i = 0; i < TEAM; i++)
            statistics.merge(warps[threadIdx.x / 32 / TEAM * TEAM + i][lane_across()]);
    }
    return statistics;
}

// The first of the tiles that share a sector of scales fetches it.
template <typename S> inline void fetch_scales(const Tile& tile) {
    if constexpr (FETCHES_SCALES && S::AXIS && STORES_SCALES && !LONG_BLOCKS && !SQUARE) {
        Place place = tile.place<S>(lane_across());  // A lane for each of the thread's rows.
        place.column -= lane_across() * WIDTH;
        if (lane_across() >= DEPTH || !place.count) return;
        auto fetch = [&](int slot, int size) {
            u8* first = tile.job.operands.array<u8>(slot) + scale_index<S>(tile.job, place) * size;
            if ((u64)first % 32 < TILE / GROUP * size) fetch_and_hold(first);
        };
        fetch(S::SCALE, SCALE_BYTES);
        if (HAS_OFFSET) fetch(S::OFFSET, 4);
    }
}

// In the order of `sum_in_pairs`. TEAM need not be a power of two.
inline float sum_along_row(float error) {
    if constexpr ((TEAM & (TEAM - 1)) == 0) {
        float errors[] = {error};
        return sum_over_team<TEAM>(errors), errors[0];
    }
    int member = lane_across() % TEAM;
    for (int distance = 1; distance < TEAM; distance *= 2) {
        float next = __shfl_down_sync(ALL_LANES, error, distance);
        if (member + distance < TEAM) error += next;
    }
    return __shfl_sync(ALL_LANES, error, threadIdx.x % 32 - member);
}

// A square's errors are summed along each of its rows, and then down them.
template <typename S>
inline int search_square(const Search& search, const Tile& tile, const Values (&chunks)[DEPTH]) {
    __shared__ float warps[LANES][THREADS / 32];
    Sample samples[DEPTH];
    #pragma unroll
    for (int i = 0; i < DEPTH; i++)
        samples[i] = search.sample<S>(tile.job, tile.place<S>(i), chunks[i]);
    return search.best<1>(0, [&](const Scale& scale) {
        float rows[DEPTH];
        #pragma unroll
        for (int i = 0; i < DEPTH; i++) rows[i] = sum_along_row(samples[i].error(scale));
        float error = sum_in_pairs<DEPTH>(rows);
        for (int distance = LANES; distance < 32; distance *= 2)
            error += __shfl_xor_sync(ALL_LANES, error, distance);
        if (TEAM == 1) return error;
        __syncthreads();
        if (threadIdx.x % 32 < LANES) warps[lane_across()][threadIdx.x / 32] = error;
        __syncthreads();
        return sum_in_pairs<TEAM>(warps[lane_across()] + threadIdx.x / 32 / TEAM * TEAM);
    });
}

// A tile that is one block has the same statistics on both sides.
constexpr bool MEASURES_ONCE = SQUARE && GROUP == TILE && !HADAMARD;

// Lanes of a team that each keep one row's scale, to store them all at once. In the GEMM layout
// that fills whole sectors. Only a lane with values knows a long block's scale or a stacked one's.
constexpr int KEEPERS = LONG_BLOCKS || STACKED ? 1 : TEAM < DEPTH ? TEAM : DEPTH;

template <typename S>
inline void quantize_side(const Quantizer& quantizer, const Tile& tile,
                          const Input (&loaded)[DEPTH], Statistics statistics) {
    const Job& job = tile.job;
    Values chunks[DEPTH];
    tile.rotate<S>(chunks, loaded);
    int choice = 0;
    if constexpr (SQUARE && !MEASURES_ONCE) statistics = measure_square<S>(tile, chunks);
    if constexpr (SQUARE && SEARCHES) {
        Search search(statistics, quantizer.at<S>(tile.place<S>(0)).global);
        choice = search_square<S>(search, tile, chunks);
    }
    Output restored[DEPTH];
    Scale kept;
    int member = lane_across() % TEAM;
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        Place place = tile.place<S>(i);
        if (MEASURES_BLOCKS && !SQUARE) merge_along_row(statistics = measure(chunks[i], place));
        Quantizer own = quantizer.at<S>(place);
        if constexpr (!SQUARE && SEARCHES) {
            Search search(statistics, own.global);
            Sample sample = search.sample<S>(job, place, chunks[i]);
            auto error_of = [&](const Scale& scale) { return sum_along_row(sample.error(scale)); };
            choice = search.best<TEAM>(member, error_of);
        }
        Scale scale = own.settle_scale<S>(statistics, choice, place);
        int keeper = i % KEEPERS;
        if (keeper == 0 || member == keeper) kept = scale;
        bool keeps = LONG_BLOCKS ? place.column == place.group() * GROUP : member <= keeper;
        if (STORES_SCALES && keeps && (keeper == KEEPERS - 1 || i == DEPTH - 1))
            store_scale<S>(job, tile.place<S>(i - keeper + (KEEPERS > 1 ? member : 0)), kept);
        Codes codes = {};
        // The branch keeps the compiler from interleaving all the chunks, which spills registers.
        if (!FAKE || place.count) codes = quantizer.encode<S>(chunks[i], scale, place);
        if (FAKE) restored[i] = restore<S>(job, place, codes, scale);
        else Packed::of(codes).store<S>(job, place);
    }
    if constexpr (FAKE && TURNS_RESTORED) turn(restored, S::IS_TURNED);
    if constexpr (FAKE) tile.store<Side<S::IS_TURNED != TURNS_RESTORED>>(restored);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    quantize_tiles(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    await_earlier_kernel();
    if (job.operands.is_noop()) return;
    Tile tile(job, block);
    fetch_scales<Straight>(tile), fetch_scales<Turned>(tile);
    Input chunks[DEPTH];
    tile.load(chunks);
    Quantizer straight(job), turned = HADAMARD ? Quantizer(job, first_amax<Turned>(job)) : straight;
    straight.store_tensor_wide<Straight>(block);
    turned.store_tensor_wide<Turned>(block);
    if (DELAYED)
        publish_tensor_amax(measure_all<Straight>(tile, chunks), job.operands.array<u32>(RECORD));
    Statistics whole = {};
    if constexpr (MEASURES_ONCE) whole = measure_square<Straight>(tile, chunks);
    if constexpr (Straight::AXIS != 0) quantize_side<Straight>(straight, tile, chunks, whole);
    if constexpr (Turned::AXIS != 0)
        turn(chunks), quantize_side<Turned>(turned, tile, chunks, whole);
}
"""

DEQUANTIZE = r"""
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    dequantize_tiles(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    await_earlier_kernel();
    Tile tile(job, block);
    StoredChunk stored[DEPTH];
    #pragma unroll
    for (int i = 0; i < DEPTH; i++)
        stored[i] = StoredChunk::load<Straight>(job, tile.place<Straight>(i));
    Output chunks[DEPTH];
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) chunks[i] = restore(job, tile.place<Straight>(i), stored[i]);
    turn(chunks);
    tile.store<Turned>(chunks);
}
"""

TRANSPOSE = r"""
extern "C" __global__ void __launch_bounds__(THREADS)
    transpose_tiles(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    await_earlier_kernel();
    Tile tile(job, block);
    Chunk<BITS16> chunks[DEPTH];  // Each code is widened to 16 bits for the turn.
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        Codes codes = Packed::load<Straight>(job, tile.place<Straight>(i)).codes();
        for (int w = 0; w < WIDTH / 2; w++)
            chunks[i].words[w] = __byte_perm(codes.fours[w / 2], 0, w % 2 ? 0x4342 : 0x4140);
    }
    turn(chunks);
    #pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        Codes codes;
        for (int f = 0; f < WIDTH / 4; f++)
            codes.fours[f] =
                __byte_perm(chunks[i].words[2 * f], chunks[i].words[2 * f + 1], 0x6420);
        Packed::of(codes).store<Turned>(job, tile.place<Turned>(i));
    }
}
"""
