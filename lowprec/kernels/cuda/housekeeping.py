"""Small kernels that touch only scales and state."""

REARRANGE_SCALES = r"""
struct Grid {
    i64 rows, columns, padded_rows, padded_columns;
};

struct Arguments {
    Operands operands;
    Divisor across, down;  // Runs of four columns in a padded row; padded rows in a matrix.
    i64 matrices;
    Grid source, target;
};

template <int SIZE> struct alignas(SIZE) Entry {
    u8 bytes[SIZE];
};

extern "C" __global__ void rearrange_scales(const __grid_constant__ Arguments arguments) {
    const Grid &source = arguments.source, &target = arguments.target;
    auto [row_number, run] = arguments.across.divide((u64)blockIdx.x * THREADS + threadIdx.x);
    auto [matrix, row] = arguments.down.divide(row_number);
    if (matrix >= arguments.matrices) return;
    using Scale = Entry<ENTRY_BYTES>;
    Scale scales[4] = {};
    for (int i = 0; i < 4; i++) {
        i64 column = 4 * run + i;
        u64 from = scale_position(SOURCE_ORDER, source.padded_rows, source.padded_columns, matrix,
                                  TRANSPOSE ? column : row * TARGET_HEIGHT / SOURCE_HEIGHT,
                                  TRANSPOSE ? row : column);
        if (row < target.rows && column < target.columns)
            scales[i] = arguments.operands.array<Scale>(SOURCE)[from];
    }
    for (int i = 0; i < 4; i++) {
        i64 column = 4 * run + i;
        u64 to = scale_position(TARGET_ORDER, target.padded_rows, target.padded_columns, matrix,
                                row, column);
        if (column < target.padded_columns) arguments.operands.array<Scale>(TARGET)[to] = scales[i];
    }
}
"""

UPDATE_SCALE = r"""
struct Arguments {
    Operands operands;
    i64 length;
};

extern "C" __global__ void update_scale(const __grid_constant__ Arguments arguments) {
    float* history = arguments.operands.array<float>(HISTORY);
    float latest = history[0], amax = is_finite(latest) ? fmaxf(latest, 0) : 0;
    // Rotate left, one stretch at a time: every thread reads before any writes.
    for (i64 start = 0; start < arguments.length; start += THREADS) {
        i64 index = start + threadIdx.x;
        float next = index + 1 < arguments.length ? history[index + 1] : latest;
        if (!MOST_RECENT && is_finite(next)) amax = fmaxf(amax, next);
        __syncthreads();
        if (index < arguments.length) history[index] = index ? next : 0;
    }
    __shared__ float each[THREADS];
    each[threadIdx.x] = amax;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (float other : each) amax = fmaxf(amax, other);
    if (amax == 0) return;
    float multiplier = fminf(fmaxf(HEADROOM / fmaxf(amax, EPSILON), SMALLEST_NORMAL), FLOAT32_MAX);
    *arguments.operands.array<u32>(MULTIPLIER) =
        bits_of(multiplier) & (POWER_OF_TWO ? 0xFF800000 : ~0u);
}
"""

COUNT_CALL = r"""
extern "C" __global__ void count_call(const __grid_constant__ Operands operands) {
    if (threadIdx.x == 0 && !operands.is_noop()) operands.array<u64>(RANDOM_STATE)[1] += 1;
}
"""
