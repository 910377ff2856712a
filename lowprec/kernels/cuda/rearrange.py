"""Moving scales from one layout to another."""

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
static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "Python packs other arguments");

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
