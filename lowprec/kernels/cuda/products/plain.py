"""Any format, any dtype and either direction of blocks, on any GPU, without the tensor cores."""

MULTIPLY = r"""
constexpr int DEPTH = 32, SIDE = 16, OWN_ROWS = ROWS / SIDE, OWN_TOKENS = TOKENS / SIDE;
static_assert(THREADS == SIDE * SIDE && ROWS % SIDE == 0 && TOKENS % SIDE == 0,
              "a square of threads covers the tile");
static_assert(sizeof(Product) == ARGUMENT_BYTES, "Python packs another Product");

inline float read_weight(const Product& product, i64 expert, i64 line, u64 place) {
    Factor b = product.b();
    const u8* codes = b.codes(expert, line) + place * BITS / 8;
    u32 skip = place * BITS % 8, both = codes[0] | (skip + BITS > 8 ? codes[1] << 8 : 0);
    i64 index = b.scale_index(expert, line, GROUP ? place / (GROUP ? GROUP : 1) : 0);
    float step = b.line_scale(expert, line);
    if (GROUP) step *= decode_scale(b.stored_scale(index));
    float value = Element::decode(both >> skip & ((1 << BITS) - 1), 0) * step;
    if (HAS_OFFSET) value += product.operands.array<float>(STRAIGHT_OFFSET)[index];
    return saturate(value, FLOAT32_MAX);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    multiply_plainly(const __grid_constant__ Product product) {
    __shared__ Sum xs[DEPTH][TOKENS + 1];
    __shared__ float weights[DEPTH][ROWS + 1];
    Tile tile = Tile::numbered(product, blockIdx.x);
    if (!tile.tokens) return;
    int own_row = threadIdx.x % SIDE, own_token = threadIdx.x / SIDE;
    Sum sums[OWN_TOKENS][OWN_ROWS] = {};
    for (i64 start = 0; tile.has_weights && start < product.length; start += DEPTH) {
        #pragma unroll 4
        for (int i = threadIdx.x; i < DEPTH * ROWS; i += THREADS) {
            int row = ACROSS_ROWS ? i % ROWS : i / DEPTH, k = ACROSS_ROWS ? i / ROWS : i % DEPTH;
            i64 down = tile.first_row + row, along = start + k;
            weights[k][row] = row >= tile.rows || along >= product.length ? 0
                              : ACROSS_ROWS ? read_weight(product, tile.expert, along, down)
                                            : read_weight(product, tile.expert, down, along);
        }
        for (int i = threadIdx.x; i < DEPTH * TOKENS; i += THREADS) {
            int token = i / DEPTH, k = i % DEPTH;
            i64 index = (tile.first_token + token) * product.token_stride + start + k;
            bool exists = token < tile.tokens && start + k < product.length;
            xs[k][token] = exists ? read_value<INPUT>(product.operands.array<u8>(X), index) : 0;
        }
        __syncthreads();
        #pragma unroll 8
        for (int k = 0; k < DEPTH; k++)
            for (int t = 0; t < OWN_TOKENS; t++)
                for (int r = 0; r < OWN_ROWS; r++)
                    sums[t][r] = fma(xs[k][own_token + SIDE * t],
                                     (Sum)weights[k][own_row + SIDE * r], sums[t][r]);
        __syncthreads();
    }
    #pragma unroll
    for (int i = 0; i < OWN_TOKENS * OWN_ROWS; i++) {
        int t = i / OWN_ROWS, r = i % OWN_ROWS;
        if (own_token + SIDE * t >= tile.tokens || own_row + SIDE * r >= tile.rows) continue;
        i64 token = tile.first_output + own_token + SIDE * t;
        i64 row = tile.first_row + own_row + SIDE * r;
        Sum total = tile.has_weights ? sums[t][r] + product.bias(tile.expert, row) : 0;
        write_value(product.operands.array<u8>(PRODUCT), token * product.rows + row, total);
    }
}
"""
