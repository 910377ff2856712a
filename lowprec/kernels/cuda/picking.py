"""Kernels that sort tokens among experts, and that return picked rows of x to their tokens."""

SUM = r"""
static_assert(CHUNKS * SPANS == 1, "a thread takes one chunk of each picked row");

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    Place place = Span(job, block, 0).place(0);
    float sums[WIDTH] = {};
    #pragma unroll 8
    for (int nth = 0; nth < PICK_COUNT; nth++) {
        Input chunk = load_picked(job, place, pick_at(job, place, nth));
        float weight = weight_at(job, place, nth);
        for (int j = 0; j < WIDTH; j++) sums[j] += chunk[j] * weight;
    }
    store_values(job, place, Output::of<false>(sums));
}
"""

DOT = r"""
static_assert(CHUNKS * SPANS == 1 && TEAM == 32, "a warp loops along a row");

extern "C" __global__ void __launch_bounds__(THREADS)
    dot_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    Span span(job, block, 0);
    Place first = span.first();
    int picks[PICK_COUNT];
    #pragma unroll
    for (int nth = 0; nth < PICK_COUNT; nth++) picks[nth] = pick_at(job, first, nth);
    float dots[PICK_COUNT] = {};
    for (; span.place(0).count; span.start += SPAN) {
        Place place = span.place(0);
        Input partner = load_input(job, place, PARTNER, 1);
        #pragma unroll
        for (int nth = 0; nth < PICK_COUNT; nth++) {
            Input chunk = load_picked(job, place, picks[nth]);
            for (int j = 0; j < WIDTH; j++)
                if (ALIGNED || j < place.count) dots[nth] = fmaf(chunk[j], partner[j], dots[nth]);
        }
    }
    sum_over_team<TEAM>(dots);
    if (threadIdx.x % TEAM || span.row >= Straight::extent(job).rows) return;
    float* own = job.operands.array<float>(DOTS) + (i64)span.row * PICK_COUNT;
    #pragma unroll
    for (int nth = 0; nth < PICK_COUNT; nth++) own[nth] = picks[nth] < 0 ? 0 : dots[nth];
}
"""

SORT = r"""
struct Arguments {
    Operands operands;
    i64 slots, count, experts;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "Python packs other arguments");

// There is a thread for each slot and then for each expert, which counts the slots before its own.
extern "C" __global__ void sort_slots(const __grid_constant__ Arguments arguments) {
    const Operands& operands = arguments.operands;
    int own = blockIdx.x * THREADS + threadIdx.x, slots = arguments.slots, before = 0;
    auto expert_of = [&](int slot) -> int {
        return min((u64)operands.index(CHOICES, CHOICES_DTYPE, slot), (u64)arguments.experts);
    };
    if (own >= slots + arguments.experts) return;
    int expert = own < slots ? expert_of(own) : own - slots;
    #pragma unroll 8
    for (int slot = 0; slot < slots; slot++) before += expert_of(slot) < expert + (slot < own);
    if (own >= slots) {
        operands.array<int>(OFFSETS)[expert] = before;
    } else {
        operands.array<int>(PLACES)[own] = expert < arguments.experts ? before : -1;
        operands.array<int>(PICKS)[before] = own / (int)arguments.count;
    }
}
"""
