"""Kernels for blocks that run along memory.

A team of TEAM threads takes a span of one row, CHUNKS chunks to a thread, and each team takes
SPANS spans. A span is a whole block where one fits, so its statistics never leave the team.
"""

WALK = r"""
static_assert((TEAM & (TEAM - 1)) == 0 && THREADS % TEAM == 0, "teams merge by halves");
static_assert(SIDES == 1, "rows are never turned");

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
        start = part.quotient * GROUP + part.remainder * (TEAM * CHUNKS * WIDTH);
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
    Input chunks[SPANS][CHUNKS];

    Share(const Job& job, u32 block) {
        #pragma unroll
        for (int s = 0; s < SPANS; s++) {
            spans[s] = Span(job, block, s);
            #pragma unroll
            for (int c = 0; c < CHUNKS; c++) chunks[s][c] = load_input(job, spans[s].place(c));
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
extern "C" __global__ void __launch_bounds__(THREADS)
    measure_rows(const __grid_constant__ JobTable table) {
    // Backwards, so that the pass after this one finds the start of x still in the L2 cache.
    u32 block = gridDim.x - 1 - blockIdx.x;
    const Job& job = table.find(block);
    if (job.operands.is_noop()) return;
    Share share(job, block);
    if (!LONG_BLOCKS && !STACKED)
        return publish_tensor_amax(share.of_all(), job.operands.array<u32>(STATISTICS));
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

QUANTIZE = r"""
static_assert(!SQUARE, "square blocks need tiles");
static_assert(!MEASURES_BLOCKS || GROUP <= TEAM * CHUNKS * WIDTH, "a team must hold a whole block");

extern "C" __global__ void __launch_bounds__(THREADS)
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
        Scale scale = own.settle_scale<Straight>(statistics, span.first(), is_first);
        #pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
            Place place = span.place(c);
            Codes codes = quantizer.encode<Straight>(share.chunks[s][c], scale, place);
            if (FAKE) store_restored(job, place, restore(codes, scale.step, scale.offset));
            else Packed::of(codes).store<Straight>(job, place);
        }
    }
    quantizer.store_tensor_wide<Straight>(block);
    if (DELAYED) publish_tensor_amax(share.of_all(), job.operands.array<u32>(HISTORY));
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
    for (int i = 0; i < SPANS * CHUNKS; i++) store_restored(job, places[i], restore(stored[i]));
}
"""
