"""The product of two small matrices of float32, at the processor's full rate."""

TILES = r"""
// A tile's sums stay in registers: ROWS of single values, each by up to WIDE lanes.
constexpr int ROWS = 6, WIDE = REGISTERS / 8 * LANES;

struct Tile {
    const float* singles;  // Rows `pitch` apart.
    i64 pitch;
    const float* wide;  // A line for each term, `wide_pitch` apart.
    i64 wide_pitch, terms;
    float* sums;
    i64 sums_pitch;
};

template <int HEIGHT, int VECTORS> APART void multiply_tile(const Tile& tile) {
    using V = Vector<float>;
    V sums[HEIGHT][VECTORS] = {};
    const float *singles = tile.singles, *wide = tile.wide;
    i64 pitch = tile.pitch, wide_pitch = tile.wide_pitch;
    UNROLL(4) for (i64 left = tile.terms; left > 0; left--) {
        unrolled<HEIGHT * VECTORS>([&](auto i) {
            constexpr int ROW = i / VECTORS, VECTOR = i % VECTORS;
            sums[ROW][VECTOR] += ((const V*)wide)[VECTOR] * singles[ROW * pitch];
        });
        singles += 1, wide += wide_pitch;
    }
    float* target = tile.sums;
    i64 sums_pitch = tile.sums_pitch;
    unrolled<HEIGHT * VECTORS>([&](auto i) {
        constexpr int ROW = i / VECTORS, VECTOR = i % VECTORS;
        ((V*)(target + ROW * sums_pitch))[VECTOR] += sums[ROW][VECTOR];
    });
}

// Any count of rows, by up to WIDE lanes.
APART void multiply_tiles(Tile tile, i64 rows, i64 lanes) {
    for (; rows > 0; rows -= ROWS) {
        i64 height = min<i64>(rows, ROWS), vectors = ceil_div(min<i64>(lanes, WIDE), LANES);
        unrolled<ROWS * (WIDE / LANES)>([&](auto i) {
            constexpr int HEIGHT = i % ROWS + 1, VECTORS = i / ROWS + 1;
            if (height == HEIGHT && vectors == VECTORS) multiply_tile<HEIGHT, VECTORS>(tile);
        });
        tile.singles += ROWS * tile.pitch, tile.sums += ROWS * tile.sums_pitch;
    }
}
"""
