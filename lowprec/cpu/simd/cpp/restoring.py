"""Reading a result's scales and values, for dequantizing and for products alike."""

RESTORING = r"""
// Calls `body` with the index of each of `count` scales in a row, from the block `first` on.
template <typename F>
inline void for_scales(const Grid& grid, i64 matrix, i64 row, i64 first, i64 count, F body) {
    auto position = [&](i64 column) {
        return scale_position(Order(grid.order), grid.padded_rows, grid.padded_columns, matrix,
                              row / grid.height, column);
    };
    i64 start = position(first);
    if (grid.order == ROW_MAJOR) {
        SIMD for (i64 i = 0; i < count; i++) body(i, start + i);
    } else {
        for (i64 i = 0; i < count; i++) body(i, position(first + i));
    }
}

// Moves the bits of the scales of a piece's blocks, of which each row has `count`.
template <bool WRITES>
APART void move_scales(const Layout& layout, const Grid& grid, u8* array, i64 bytes,
                       const Piece& piece, i64 count, u32* bits) {
    i64 matrix = piece.row / layout.rows, top = piece.row % layout.rows;
    i64 first = piece.column / layout.group;
    i64 height = piece.height;
    if (grid.order == ROW_MAJOR && grid.height == 1 && count == grid.padded_columns)
        count *= height, height = 1;
    auto as = [=](auto type) {
        using T = decltype(type);
        for (i64 row = 0; row < height; row++) {
            u32* own = bits + row * count;
            for_scales(grid, matrix, top + row, first, count, [=](i64 i, i64 at) {
                if (WRITES) write<T>(array + at * sizeof(T), own[i]);
                else own[i] = read<T>(array + at * sizeof(T));
            });
        }
    };
    bytes == 4 ? as(u32()) : bytes == 2 ? as(u16()) : as(u8());
}

inline void restore_codes(const Layout& layout, const u8* codes, Piece piece, i64 pitch, i64 span,
                          const float* steps, const float* offsets, float* values,
                          Fetcher fetcher) {
    layout.decode(codes, piece.height * pitch / span, span, steps, offsets, values, fetcher);
    if (layout.hadamard) rotate(values, pitch, piece, layout.hadamard, true);
}

// Those of the largest magnitude, which order as it does, with NaN highest.
inline u32 largest_bits(const float* values, i64 count) {
    int top = 0;
    for (i64 i = 0; i < count; i++) top = max<int>(top, bits_of(values[i]) & 0x7FFFFFFF);
    return top;
}

// Reads pieces of one matrix that start at a multiple of 128. Their spans all have one length,
// which divides both that and the blocks.
struct Reader {
    const Layout& layout;
    Fields fields;
    i64 most_values;
    Arena& arena;
    i64 span = layout.span;
    u8* codes = arena.buffer<u8>(most_values);
    u32* bits = arena.buffer<u32>(most_values / span);
    u32* owners = arena.buffer<u32>(most_values / span);  // The block of each span of a row.
    float* steps = arena.buffer<float>(most_values / span);
    float* offsets = arena.buffer<float>(most_values / span * layout.has_offset);

    const u8* data_of(Piece piece) const {
        return fields.data + piece.row * layout.row_bytes + piece.column / 8 * layout.bits;
    }

    // Of the scales of the rows below, where those are one run.
    Lines scales_after(Piece piece) const {
        const Grid& grid = layout.grid;
        if (grid.order != ROW_MAJOR || grid.height > 1 || piece.width < layout.length) return {};
        u64 row_bytes = grid.padded_columns * layout.scale_bytes * !layout.is_per_tensor;
        return {(u64)fields.scale + (piece.row + piece.height) * row_bytes, row_bytes};
    }

    void read_codes(Piece piece, i64 pitch) {
        layout.unpack(codes, pitch, data_of(piece), layout.row_bytes, piece.height, piece.width);
    }

    // Spans past the piece's end take its last block's.
    APART void read_spans(u8* array, i64 bytes, Piece piece, i64 pitch, u32* target) {
        i64 group = layout.group, within = piece.column % group, spans = pitch / span;
        i64 blocks = ceil_div(within + piece.width, group);
        move_scales<false>(layout, layout.grid, array, bytes, piece, blocks, target);
        if (blocks == spans) return;
        for (i64 i = 0, block = 0, end = group - within; i < spans; i++) {
            if (i * span >= end && block + 1 < blocks) block++, end += group;
            owners[i] = block;
        }
        for (i64 row = piece.height - 1; row >= 0; row--)  // Backwards, since it is in place.
            for (i64 i = spans - 1; i >= 0; i--)
                target[row * spans + i] = target[row * blocks + owners[i]];
    }

    APART void read_steps(Piece piece, i64 pitch) {
        i64 spans = pitch / span, each = layout.rows_per_tensor;
        if (!layout.is_per_tensor) read_spans(fields.scale, layout.scale_bytes, piece, pitch, bits);
        if (layout.has_offset) read_spans(fields.offset, 4, piece, pitch, (u32*)offsets);
        u8* wide = layout.is_per_tensor ? fields.scale : fields.global_scale;
        for (i64 done = 0, rows; done < piece.height; done += rows) {
            i64 row = piece.row + done, first = done * spans;
            rows = min(piece.height - done, each - row % each);
            float own = wide ? read<float>(wide + row / each * 4) : 1;
            if (layout.is_per_tensor) {
                for (i64 i = 0; i < rows * spans; i++) steps[first + i] = own;
            } else {
                layout.decode_scales(bits + first, own, steps + first, rows * spans);
            }
        }
    }

    // Of the `count` values just read. A finite code can do so only under a huge step or offset.
    bool may_overflow(i64 count) const {
        u32 largest = largest_bits(steps, count / span);
        if (layout.has_offset) largest = max(largest, largest_bits(offsets, count / span));
        return largest > bits_of(0x1p60f);
    }

    // `pitch` is a multiple of the span.
    void restore(Piece piece, float* values, i64 pitch, Fetcher fetcher = {}) {
        bool is_whole = piece.width == pitch && (piece.height == 1 || layout.length == pitch);
        const u8* own = layout.bits == 8 && is_whole ? data_of(piece) : codes;
        if (own == codes) read_codes(piece, pitch);
        read_steps(piece, pitch);
        restore_codes(layout, own, piece, pitch, span, steps, offsets, values, fetcher);
    }
};
"""

DEQUANTIZE = r"""
struct Dequantizer {
    const Dequantizing& plan;
    const Operands& operands;
    Arena arena;
    i64 most_values = (plan.cut.height + 8) * plan.cut.width;
    Reader reader = {plan.layout, Fields::first(operands), most_values, arena};
    float* values = arena.buffer<float>(most_values);

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](Piece piece) {
            i64 pitch = round_up(piece.width, reader.span);
            Fetcher fetcher = fetcher_after(plan.restored, operands.restored, piece);
            auto rows = (float*)float_rows(plan.restored, operands.restored, piece, pitch);
            if (rows && plan.may_write_directly) {
                reader.restore(piece, rows, pitch, fetcher);
                if (!reader.may_overflow(piece.height * pitch)) return;
            }
            reader.restore(piece, values, pitch, fetcher);
            store(plan.restored, operands.restored, piece, values, pitch, true);
        });
    }
};
KERNEL(dequantize, Dequantizer, Dequantizing, run)

struct Rotator {
    const Rotating& plan;
    const Operands& operands;
    Arena arena;
    float* values = arena.buffer<float>((plan.cut.height + 8) * plan.cut.width);

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](Piece piece) {
            i64 pitch = round_up(piece.width, 8);
            load_rotated(plan.x, operands.x, piece, plan.run * plan.rounds, values, pitch);
            if (!plan.rounds) rotate(values, pitch, piece, plan.run, plan.is_inverse);
            store(plan.restored, operands.restored, piece, values, pitch, false);
        });
    }
};
KERNEL(rotate_array, Rotator, Rotating, run)
"""
