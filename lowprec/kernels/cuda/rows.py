"""Kernels for blocks that run along memory.

A team of TEAM threads takes a span of one row, CHUNKS chunks to a thread, and each team takes
SPANS spans. A span is a whole block where one fits, so its statistics never leave the team.
"""

WALK = r"""
static_assert((TEAM & (TEAM - 1)) == 0 && THREADS % TEAM == 0, "teams merge by halves");
static_assert(SIDES == 1, "rows are never turned");
static_assert(TEAM >= RUN_LANES || (CHUNKS == 1 && GROUP == TEAM * WIDTH), "runs must lie in turn");
static_assert(ROW_TEAM % TEAM == 0 && (ROW_TEAM == THREADS || SPANS == 1 || !ROW_TEAM),
              "all the spans of a thread that normalizes must lie in one row");
constexpr int SPAN = TEAM * CHUNKS * WIDTH;

struct Span {
    Index matrix, row, start, end;

    Span() = default;

    Span(const Job& job, u32 block, int turn) {
        const Extent& extent = Straight::extent(job);
        Unsigned index = ((Unsigned)block * SPANS + turn) * (THREADS / TEAM) + threadIdx.x / TEAM;
        auto [row_number, span] = job.across.divide(index);
        Division down = BATCH_DIMS ? job.down.divide(row_number) : Division{0, row_number};
        matrix = down.quotient;
        row = BATCH_DIMS && matrix >= job.batch[0] ? NO_ROW : down.remainder;

        Division part = !SPAN_PER_GROUP ? Division{0, span}
                        : LONG_BLOCKS   ? job.segments.divide(span)
                                        : Division{span, 0};
        start = part.quotient * GROUP + part.remainder * SPAN;
        end = row < extent.rows ? extent.length.value : 0;
        if (SPAN_PER_GROUP) end = min(end, Index((part.quotient + 1) * GROUP));
    }

    Place place(int chunk) const {
        Index column = start + (chunk * TEAM + threadIdx.x % TEAM) * WIDTH;
        return {matrix, row, column, count_before(end, column)};
    }

    Place first() const { return {matrix, row, start, count_before(end, start)}; }

    bool starts_block() const {
        return !LONG_BLOCKS || (GROUP ? (Unsigned)start % (GROUP ? GROUP : 1) : start) == 0;
    }
};

// A thread's share of x. All loads are issued before any is used.
struct Share {
    Span spans[SPANS];
    Input loaded[SPANS][CHUNKS];
    Values chunks[SPANS][CHUNKS];

    auto fused(const Job& job) {
        auto chunk = [this](int i) -> Input& { return loaded[i / CHUNKS][i % CHUNKS]; };
        auto place = [this](int i) { return spans[i / CHUNKS].place(i % CHUNKS); };
        return fuser<SPANS * CHUNKS>(job, chunk, place);
    }

    // `skip` moves each span along its block.
    Share(const Job& job, u32 block, Index skip = 0) {
        #pragma unroll
        for (int s = 0; s < SPANS; s++) {
            spans[s] = Span(job, block, s), spans[s].start += skip;
            #pragma unroll
            for (int c = 0; c < CHUNKS; c++) loaded[s][c] = load_x(job, spans[s].place(c));
        }
        fused(job).run();
        #pragma unroll
        for (int i = 0; i < SPANS * CHUNKS; i++) {
            int s = i / CHUNKS, c = i % CHUNKS;
            chunks[s][c] = rotated<Straight>(job, spans[s].place(c), loaded[s][c]);
        }
    }

    Statistics of_span(int s) const {
        Statistics statistics = measure(chunks[s][0], spans[s].place(0));
        #pragma unroll
        for (int c = 1; c < CHUNKS; c++) statistics.merge(measure(chunks[s][c], spans[s].place(c)));
        return statistics;
    }

    Statistics of_all() const {
        Statistics statistics = of_span(0);
        #pragma unroll
        for (int s = 1; s < SPANS; s++) statistics.merge(of_span(s));
        return statistics;
    }
};
"""

MEASURE = r"""
static_assert(ROUNDS == 1 || !(LONG_BLOCKS || STACKED || ROW_TEAM), "rounds share one amax");

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    measure_rows(const __grid_constant__ JobTable table) {
    // Backwards, so that the pass after this one finds the start of x still in the L2 cache.
    u32 block = gridDim.x - 1 - blockIdx.x;
    const Job& job = table.find(block);
    if (job.operands.is_noop() || job.operands.has_delayed_scale()) return;
    Share share(job, block * ROUNDS);
    if (!LONG_BLOCKS && !STACKED) {
        Statistics statistics = share.of_all();
        #pragma unroll 1
        for (int round = 1; round < ROUNDS; round++)
            statistics.merge(Share(job, block * ROUNDS + round).of_all());
        return publish_tensor_amax(statistics, job.operands.array<u32>(STATISTICS));
    }
    #pragma unroll
    for (int s = 0; s < SPANS; s++) {
        Statistics statistics = share.of_span(s);
        merge_team<TEAM>(statistics);
        Place first = share.spans[s].first();
        if (first.count && threadIdx.x % TEAM == 0)
            statistics.publish(
                STACKED ? job.operands.array<u32>(STATISTICS) + tensor_of<Straight>(job, first)
                        : block_keys<Straight>(job, first));
    }
}
"""

CAST = r"""
static_assert(!SQUARE, "square blocks need tiles");

constexpr int WARP_TEAM = TEAM < 32 ? TEAM : 32;

struct SpanSamples {
    Sample samples[CHUNKS];

    SpanSamples(const Job& job, const Search& search, const Share& share, int s) {
        #pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            samples[c] = search.sample<Straight>(job, share.spans[s].place(c), share.chunks[s][c]);
    }

    float operator()(const Scale& scale) const {
        float errors[CHUNKS];
        #pragma unroll
        for (int c = 0; c < CHUNKS; c++) errors[c] = samples[c].error(scale);
        sum_over_team<TEAM>(errors);
        return sum_in_pairs<CHUNKS>(errors);
    }
};

inline void cast_span(const Quantizer& quantizer, const Share& share, int s, const Scale& scale) {
    const Job& job = quantizer.job;
    #pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        Place place = share.spans[s].place(c);
        Codes codes = quantizer.encode<Straight>(share.chunks[s][c], scale, place);
        if (FAKE) store_values(job, place, restore<Straight>(job, place, codes, scale));
        else Packed::of(codes).store<Straight>(job, place);
    }
}
"""

QUANTIZE = r"""
static_assert(!MEASURES_BLOCKS || GROUP <= SPAN, "a team must hold a whole block");

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    quantize_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    if (job.operands.is_noop()) return;
    Share share(job, block);
    Quantizer quantizer(job);
    #pragma unroll
    for (int s = 0; s < SPANS; s++) {
        const Span& span = share.spans[s];
        Statistics statistics = {};
        if (MEASURES_BLOCKS) merge_team<TEAM, SPANS>(statistics = share.of_span(s), s);
        bool is_first = threadIdx.x % TEAM == 0 && span.starts_block();
        Quantizer own = quantizer.at<Straight>(span.first());
        int choice = 0;
        if constexpr (SEARCHES) {
            Search search(statistics, own.global);
            SpanSamples samples(job, search, share, s);
            choice = search.best<WARP_TEAM>(threadIdx.x % WARP_TEAM, samples);
        }
        Scale scale = own.settle_scale<Straight>(statistics, choice, span.first());
        if (STORES_SCALES && is_first) store_scale<Straight>(job, span.first(), scale);
        cast_span(quantizer, share, s, scale);
    }
    quantizer.store_tensor_wide<Straight>(block);
    if (DELAYED) publish_tensor_amax(share.of_all(), job.operands.array<u32>(RECORD));
}
"""

SEARCH = r"""
static_assert(SEARCHES && TEAM == THREADS && SPANS == 1, "a thread block searches one long block");
static_assert(SPAN == SUMMED_IN_PAIRS, "the errors of spans are added in order");

// For a block that no team can hold. It is read again for each candidate, mostly from a cache.
extern "C" __global__ void __launch_bounds__(THREADS)
    search_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    if (job.operands.is_noop()) return;
    Span whole(job, block, 0);
    auto for_each_span = [&](auto work) {
        for (Index skip = 0; skip < whole.end - whole.start; skip += SPAN)
            work(Share(job, block, skip));
    };
    Statistics statistics = Statistics::of_nothing();
    for_each_span([&](const Share& share) { statistics.merge(share.of_span(0)); });
    merge_team<TEAM>(statistics);
    Quantizer quantizer(job);
    Search search(statistics, quantizer.global);
    int choice = search.best<1>(0, [&](const Scale& scale) {
        float error = 0;
        for_each_span([&](const Share& share) {
            error += SpanSamples(job, search, share, 0)(scale);
        });
        return error;
    });
    Scale scale = quantizer.settle_scale<Straight>(statistics, choice, whole.first());
    if (STORES_SCALES && threadIdx.x == 0) store_scale<Straight>(job, whole.first(), scale);
    for_each_span([&](const Share& share) { cast_span(quantizer, share, 0, scale); });
}
"""

FACTOR = r"""
static_assert(SPANS == 1 && !NORMALIZES && !HADAMARD, "a team takes a row as it is, or adds to it");

// For a norm whose cast does not hold whole rows. It also writes any sum with a residual.
extern "C" __global__ void __launch_bounds__(THREADS)
    factor_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    const Extent& extent = Straight::extent(job);
    float squares = 0;
    for (Index skip = 0; skip < extent.length; skip += SPAN)
        squares += Share(job, block, skip).fused(job).squares();
    float factor = row_factor<TEAM>(job, squares);
    Place first = Span(job, block, 0).first();
    if (first.count && threadIdx.x % TEAM == 0)
        *stored_factor(job, -(i64)first.row_number(extent)) = factor;
}
"""

ROTATE = r"""
extern "C" __global__ void __launch_bounds__(THREADS)
    rotate_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    #pragma unroll
    for (int i = 0; i < SPANS * CHUNKS; i++) {
        Place place = Span(job, block, i / CHUNKS).place(i % CHUNKS);
        Input chunk = load_input(job, place);
        if (AS_QUANTIZED) {
            store_values(job, place, rotated<Straight>(job, place, chunk));
            continue;
        }
        float values[WIDTH];
        for (int j = 0; j < WIDTH; j++) values[j] = chunk[j];
        bool is_wanted = is_rotated<Straight>(job, place);
        store_values(job, place, rotated<OUTPUT, INVERSE>(values, is_wanted));
    }
}
"""

DEQUANTIZE = r"""
extern "C" __global__ void __launch_bounds__(THREADS)
    dequantize_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    Place places[SPANS * CHUNKS];
    StoredChunk stored[SPANS * CHUNKS];
    #pragma unroll
    for (int i = 0; i < SPANS * CHUNKS; i++) {
        places[i] = Span(job, block, i / CHUNKS).place(i % CHUNKS);
        stored[i] = StoredChunk::load<Straight>(job, places[i]);
    }
    #pragma unroll
    for (int i = 0; i < SPANS * CHUNKS; i++)
        store_values(job, places[i], restore(job, places[i], stored[i]));
}
"""
