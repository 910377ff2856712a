"""The Hadamard rotation of runs of chunks, in the order of `cpu.reference.rotation`."""

ROTATION = r"""
constexpr int RUN_LANES = HADAMARD > WIDTH ? HADAMARD / WIDTH : 1;
static_assert(!HADAMARD || WIDTH == 16, "a chunk takes the signs of sixteen values");

// Neighbouring lanes hold a run's chunks, and every lane of the warp must call it.
template <bool IS_INVERSE> inline void rotate_run(float (&values)[WIDTH]) {
    int member = threadIdx.x % RUN_LANES;
    auto scale = [&] {
        float factor = RUN_LANES > 1 && SIGNS_OF_SIXTEENS >> member & 1 ? -NORM : NORM;
        #pragma unroll
        for (int i = 0; i < WIDTH; i++) values[i] *= SIGNS_WITHIN_16 >> i & 1 ? -factor : factor;
    };
    if (!IS_INVERSE) scale();
    #pragma unroll
    for (int step = 0; step < 4 * WIDTH; step++) {
        int distance = 1 << step / WIDTH, i = step % WIDTH;
        if (i & distance) continue;
        float low = values[i], high = values[i + distance];
        values[i] = low + high, values[i + distance] = low - high;
    }
    #pragma unroll
    for (int distance = 1; distance < RUN_LANES; distance *= 2) {
        float sign = member & distance ? -1 : 1;
        #pragma unroll
        for (float& value : values)
            value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    if (IS_INVERSE) scale();
}

// A row's last run is left as it is if it is short.
template <typename S> inline bool is_rotated(const Job& job, const Place& place) {
    if (ALIGNED && HADAMARD == WIDTH) return true;
    return (place.column | (HADAMARD - 1)) < S::extent(job).length;
}

template <Dtype TYPE, bool IS_INVERSE = false, bool SATURATES = false>
inline Chunk<TYPE> rotated(float (&values)[WIDTH], bool is_wanted) {
    Chunk<TYPE> plain = Chunk<TYPE>::template of<SATURATES>(values);
    if constexpr (HADAMARD > 0) rotate_run<IS_INVERSE>(values);
    return HADAMARD && is_wanted ? Chunk<TYPE>::template of<SATURATES>(values) : plain;
}

// What the format quantizes in place of a chunk of x. Every lane of the warp must call it.
template <typename S, Dtype TYPE>
inline Values rotated(const Job& job, const Place& place, const Chunk<TYPE>& chunk) {
    if constexpr (HADAMARD == 0) {
        return chunk;
    } else {
        float values[WIDTH];
        for (int i = 0; i < WIDTH; i++) values[i] = chunk[i];
        rotate_run<false>(values);
        bool is_wanted = is_rotated<S>(job, place);
        Chunk<TYPE> rounded = chunk;
        if (is_wanted) rounded = Input::of<false>(values);
        if constexpr (TYPE != FLOAT16) {
            return rounded;
        } else {  // A value that would overflow is left unrounded. That is rare, so look once.
            float widened[WIDTH];
            for (int i = 0; i < WIDTH; i++) widened[i] = rounded[i];
            if (__any_sync(ALL_LANES, !is_finite(extreme_of<LARGER_MAGNITUDE>(rounded))))
                for (int i = 0; i < WIDTH; i++)
                    if (is_wanted && !is_finite(widened[i])) widened[i] = values[i];
            return Values::of<false>(widened);
        }
    }
}
"""
