"""Noise for stochastic rounding."""

NOISE = r"""
// The count moves atomically, so that no two calls find the same.
EXPORT i64 draw(const void*, const Operands& operands, i64, u8* memory) {
    if (!memory) return 0;
    u64 *state = (u64*)operands.random_state, *found = (u64*)operands.draw;
    found[0] = state[0], found[1] = __atomic_fetch_add(state + 1, 1, __ATOMIC_RELAXED);
    return 0;
}

// `cpu.reference.noise` describes the counter. `words` has room for a row's bytes.
APART void fill_noise(const Quantizing& plan, const Operands& operands, Piece piece, u32* words,
                      float* noise, i64 pitch) {
    u64 seed = operands.draw ? read<u64>(operands.draw) : (u64)operands.seed;
    u64 call = operands.draw ? read<u64>(operands.draw + 8) : 0;
    u32 labels = plan.axis << 8 | u32(call >> 32) << 16, tensor = (u64)operands.tensor_index;
    i64 skipped = piece.column % 16, draws = ceil_div(skipped + pitch, 16);
    for (i64 row = 0; row < piece.height; row++, noise += pitch) {
        u64 first = (piece.row + row) * ceil_div(plan.layout.length, 16) + piece.column / 16;
        SIMD for (i64 i = 0; i < draws; i++) {
            u64 at = first + i;
            uint4 own = philox({u32(at), u32(at >> 32) | labels, tensor, u32(call)}, seed);
            words[4 * i] = own.x, words[4 * i + 1] = own.y;
            words[4 * i + 2] = own.z, words[4 * i + 3] = own.w;
        }
        const u8* bytes = (const u8*)words + skipped;
        SIMD for (i64 i = 0; i < pitch; i++) noise[i] = (bytes[i] - 127.5f) / 256;
    }
}
"""
