"""Noise for stochastic rounding. `cpu.reference.noise` describes the counter."""

PHILOX = r"""
inline uint4 philox(uint4 counter, u64 seed) {
    u32 key_low = seed, key_high = seed >> 32;
    #pragma unroll
    for (int round = 0; round < 10; round++) {
        u64 first = (u64)counter.x * 0xD2511F53u, second = (u64)counter.z * 0xCD9E8D57u;
        counter = {u32(second >> 32) ^ counter.y ^ key_low, u32(second),
                   u32(first >> 32) ^ counter.w ^ key_high, u32(first)};
        key_low += 0x9E3779B9, key_high += 0xBB67AE85;
    }
    return counter;
}
"""

NOISE = r"""
constexpr bool STOCHASTIC = TENSOR_INDEX >= 0;
static_assert(STOCHASTIC == (SEED >= 0 || DRAW >= 0), "noise needs a seed and a tensor's index");

struct NoiseSource {
    u64 seed, call;

    static NoiseSource of(const Operands& operands) {
        if (DRAW < 0) return {SEED < 0 ? 0 : operands.number(SEED), 0};
        const u32* state = operands.array<u32>(DRAW);
        return {state[0] | (u64)state[1] << 32, state[2] | (u64)state[3] << 32};
    }

    // For each value of a chunk, one of 256 evenly spaced numbers in (-0.5, 0.5).
    template <typename S> void fill(float* noise, const Job& job, const Place& place) const {
        const Extent& extent = S::extent(job);
        Unsigned draws_per_row = (extent.length + 15) >> 4;
        u64 position = place.row_number(extent) * draws_per_row + (place.column >> 4);
        u32 labels = S::AXIS << 8 | u32(call >> 32) << 16,
            tensor = job.operands.number(TENSOR_INDEX);
        uint4 draw = philox({u32(position), u32(position >> 32) | labels, tensor, u32(call)}, seed);
        if (WIDTH == 8 && place.column & 8) draw.x = draw.z, draw.y = draw.w;
        u32 words[] = {draw.x, draw.y, draw.z, draw.w};
        // A byte r placed in 0x4300rr80 makes the float 128 + (r + 0.5) / 256.
        for (int i = 0; i < WIDTH; i++)
            noise[i] =
                float_of(__byte_perm(words[i / 4], 0x43000080, 0x7604 + 16 * (i % 4))) - 128.5f;
    }
};
"""
