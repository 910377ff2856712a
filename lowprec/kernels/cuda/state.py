"""Moving on the state of delayed scaling and of stochastic rounding."""

RULE = r"""
// For a positive amax. `headroom` is the largest element, less any margin.
inline float delayed_multiplier(float amax, float headroom) {
    float multiplier = fminf(fmaxf(headroom / fmaxf(amax, EPSILON), SMALLEST_NORMAL), FLOAT32_MAX);
    return float_of(bits_of(multiplier) & (POWER_OF_TWO ? 0xFF800000 : ~0u));
}
"""

UPDATE_SCALE = r"""
struct Arguments {
    Operands operands;
    i64 length;
};
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "Python packs other arguments");

extern "C" __global__ void update_scale(const __grid_constant__ Arguments arguments) {
    float* history = arguments.operands.array<float>(HISTORY);
    float latest = history[0], amax = is_finite(latest) ? fmaxf(latest, 0) : 0;
    if (latest == 0) return;  // Nothing was cast. Every thread has read it before any writes.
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
    if (amax > 0) *arguments.operands.array<float>(MULTIPLIER) = delayed_multiplier(amax, HEADROOM);
}
"""

DRAW = r"""
static_assert(sizeof(Operands) == ARGUMENT_BYTES, "Python packs other arguments");

// The count moves atomically, so calls on different streams cannot find the same one.
extern "C" __global__ void draw(const __grid_constant__ Operands operands) {
    if (threadIdx.x != 0) return;
    u64 *state = operands.array<u64>(RANDOM_STATE), *found = operands.array<u64>(DRAW);
    found[0] = state[0];
    found[1] = atomicAdd(state + 1, !operands.is_noop());
}
"""
