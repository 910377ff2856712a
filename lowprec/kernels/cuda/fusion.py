"""The float step of a fused cast, which changes chunks of x as soon as they are loaded."""

FUSION = r"""
constexpr bool GATES = UP >= 0, ADDS = RESIDUAL >= 0, NORMALIZES = WEIGHT >= 0;
constexpr int UP_VIEW = 1, WEIGHT_VIEW = 1, RESIDUAL_VIEW = 2, FACTORS_VIEW = 2;
static_assert(!GATES || (VIEWS == 2 && !ADDS && !NORMALIZES), "a gate has only x and up");
static_assert(!ADDS || VIEWS == 4, "the views are x, weight, residual and summed");
static_assert(!NORMALIZES || (ROW_TEAM > 0) != (ROW_FACTORS >= 0), "a factor is found or read");
static_assert(!(GATES || ADDS || NORMALIZES) || INPUT != FLOAT64, "the step is in float32");
static_assert(PICKS < 0 || (BATCH_DIMS == 0 && !GATES && !NORMALIZES), "picks are a matrix's rows");

// The nth of the PICK_COUNT rows of x that make up a place's row; negative if there is none.
inline int pick_at(const Job& job, const Place& place, int nth = 0) {
    return place.count ? job.operands.array<int>(PICKS)[(i64)place.row * PICK_COUNT + nth] : -1;
}

inline float weight_at(const Job& job, const Place& place, int nth = 0) {
    if (PICK_WEIGHTS < 0 || pick_at(job, place, nth) < 0) return 1;
    return job.operands.array<float>(PICK_WEIGHTS)[(i64)place.row * PICK_COUNT + nth];
}

inline Input load_picked(const Job& job, const Place& place, int pick) {
    Input chunk = {};
    i64 offset = (i64)pick * Straight::extent(job).length + place.column;
    if (pick >= 0) chunk.load(job.operands.array<u8>(X) + offset * chunk.SIZE, 1, place.count);
    return chunk;
}

// The chunk of x that a cast takes at a place.
inline Input load_x(const Job& job, const Place& place) {
    return PICKS < 0 ? load_input(job, place) : load_picked(job, place, pick_at(job, place));
}

// In PyTorch's order of operations, so that GELU's negative tail cancels as it does there.
inline float activated(float x) {
    if (ACTIVATION == GELU) return 0.5f * x * (1 + erff(x * 0.70710678f));
    if (ACTIVATION == GELU_TANH)
        return 0.5f * x * (1 + tanhf(0.79788456f * fmaf(0.044715f, x * x * x, x)));
    if (!Input::PAIRED) return x / (1 + expf(-x));
    // Rounding to 16 bits hides the error. The quarters keep the reciprocal from being flushed.
    return 0.25f * x * rough_reciprocal(fmaf(rough_exp2(x * -1.44269504f), 0.25f, 0.25f));
}

template <typename Function> inline Input chunk_of(Function value_at) {
    float values[WIDTH];
    #pragma unroll
    for (int i = 0; i < WIDTH; i++) values[i] = value_at(i);
    return Input::of<false>(values);
}

// The sum or the product. Rounding through float32 gives the same as rounding once.
template <bool IS_SUM> inline Input combined(Input a, const Input& b) {
    if constexpr (Input::PAIRED && ARCH >= 80) {
        constexpr u32 ONES = INPUT == FLOAT16 ? 0x3C003C00 : 0x3F803F80;
        #pragma unroll
        for (int i = 0; i < Input::WORDS; i++)
            a.words[i] = IS_SUM ? fma_pairs<INPUT>(a.words[i], ONES, b.words[i])
                                : fma_pairs<INPUT>(a.words[i], b.words[i]);
        return a;
    }
    return chunk_of([&](int i) { return IS_SUM ? a[i] + b[i] : a[i] * b[i]; });
}

// What SIZE neighbouring threads, which have seen a whole row, multiply it by.
template <int SIZE> inline float row_factor(const Job& job, float squares) {
    float total[] = {squares};
    sum_over_team<SIZE>(total);
    return 1 / sqrtf(total[0] / Straight::extent(job).length.value + NORM_EPSILON);
}

// An earlier pass leaves each row's factor in scratch, counting back from its end.
inline float* stored_factor(const Job& job, i64 offset) {
    return job.operands.array<float>(ROW_FACTORS) - 1 + offset;
}

// A thread's N chunks of x. `chunk(i)` refers to one, and `place(i)` says where it lies.
template <int N, typename Chunks, typename Places> struct Fuser {
    const Job& job;
    Chunks chunk;
    Places place;

    // Every thread of the block must call it. Missing chunks stay zeros.
    void run() const {
        if constexpr (PICK_WEIGHTS >= 0) weigh();
        if constexpr (GATES) gate();
        if constexpr (ADDS) add_residual();
        if constexpr (NORMALIZES) normalize();
    }

    template <Dtype TYPE> void load(Chunk<TYPE> (&chunks)[N], int slot, int view) const {
        #pragma unroll
        for (int i = 0; i < N; i++) chunks[i] = load_input<TYPE>(job, place(i), slot, view);
    }

    void weigh() const {
        #pragma unroll
        for (int i = 0; i < N; i++) {
            float weight = weight_at(job, place(i));
            chunk(i) = chunk_of([&](int j) { return chunk(i)[j] * weight; });
        }
    }

    void gate() const {
        Input ups[N];
        load(ups, UP, UP_VIEW);
        // Without this branch, the compiler would put off loading up until the activation is done.
        int counts = 0;
        for (int i = 0; i < N; i++) counts |= place(i).count;
        if (!__any_sync(ALL_LANES, counts)) return;
        #pragma unroll
        for (int i = 0; i < N; i++) {
            Input gate = chunk_of([&](int j) { return activated(chunk(i)[j]); });
            chunk(i) = combined<false>(gate, ups[i]);
        }
    }

    void add_residual() const {
        Input residuals[N];
        load(residuals, RESIDUAL, RESIDUAL_VIEW);
        #pragma unroll
        for (int i = 0; i < N; i++) {
            chunk(i) = combined<true>(chunk(i), residuals[i]);
            if (SUMMED >= 0) store_values(job, place(i), chunk(i), SUMMED);
        }
    }

    float squares() const {
        float sums[N] = {};
        #pragma unroll
        for (int i = 0; i < N; i++) {
            int count = place(i).count;
            #pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                // Widened as it will be later, bfloat16 would be kept so, in twice the registers.
                float value = INPUT == BFLOAT16 ? float_of(__byte_perm(chunk(i).words[j / 2], 0,
                                                                       j % 2 ? 0x3244 : 0x1044))
                                                : chunk(i)[j];
                if (ALIGNED || j < count) sums[i] = fmaf(value, value, sums[i]);
            }
        }
        return sum_in_pairs<N>(sums);
    }

    // Only a transposed x has chunks that run across its rows, and those are never ALIGNED.
    Chunk<FLOAT32> load_factors(const Place& place, int view) const {
        const Number* strides = job.strides[view];
        const float* first = stored_factor(job, element_offset(job, strides, place, strides[0]));
        Chunk<FLOAT32> factors = {};
        if (place.count && !ALIGNED && strides[0].value)
            factors.load((const u8*)first, strides[0], place.count);
        else if (place.count)
            for (u32& word : factors.words) word = bits_of(*first);
        return factors;
    }

    void normalize() const {
        Chunk<WEIGHT_DTYPE> weights[N];
        load(weights, WEIGHT, WEIGHT_VIEW);
        float shared = ROW_TEAM ? row_factor<ROW_TEAM>(job, squares()) : 0;
        #pragma unroll
        for (int i = 0; i < N; i++) {
            Chunk<FLOAT32> factors = {};
            if (!ROW_TEAM) factors = load_factors(place(i), FACTORS_VIEW);
            else if (place(i).count)
                for (u32& word : factors.words) word = bits_of(shared);
            chunk(i) = chunk_of([&](int j) { return chunk(i)[j] * factors[j] * weights[i][j]; });
        }
    }
};

template <int N, typename Chunks, typename Places>
inline Fuser<N, Chunks, Places> fuser(const Job& job, Chunks chunk, Places place) {
    return {job, chunk, place};
}
"""

GRADIENT = r"""
static_assert(CHUNKS * SPANS == 1 && ACTIVATION == SILU, "a thread takes a chunk of each half");

extern "C" __global__ void __launch_bounds__(THREADS)
    ungate_rows(const __grid_constant__ JobTable table) {
    u32 block = blockIdx.x;
    const Job& job = table.find(block);
    Place left = Span(job, block, 0).place(0), right = left;
    right.column += Straight::extent(job).length;
    Input gate = load_input(job, left), up = load_input(job, right);
    Input gradient = load_input(job, left, PARTNER, 1);
    float sigmoids[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        sigmoids[i] = Input::PAIRED ? rough_reciprocal(1 + rough_exp2(gate[i] * -1.44269504f))
                                    : 1 / (1 + expf(-gate[i]));
    store_values(job, left, chunk_of([&](int i) {
        return gradient[i] * up[i] * (sigmoids[i] * fmaf(gate[i], 1 - sigmoids[i], 1));
    }));
    Input of_up = chunk_of([&](int i) { return gradient[i] * (gate[i] * sigmoids[i]); });
    store_values(job, right, of_up);
}
"""
